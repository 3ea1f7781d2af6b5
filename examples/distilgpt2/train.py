"""Fine-tunes distilgpt2 for 40 steps on the CPU, and saves 8 checkpoints in run/."""

from text import splits
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

NAME = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
rows = splits(tokenizer)
arguments = TrainingArguments(
    "run",
    max_steps=40,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    learning_rate=2e-4,
    lr_scheduler_type="constant",
    eval_strategy="steps",
    eval_steps=5,
    save_steps=5,
    save_only_model=True,
    use_cpu=True,
)
Trainer(
    AutoModelForCausalLM.from_pretrained(NAME),
    arguments,
    train_dataset=rows["train"],
    eval_dataset=rows["validation"],
    processing_class=tokenizer,
).train()
