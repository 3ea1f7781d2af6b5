"""Tiny runs of the real Hugging Face Trainer."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, Trainer, TrainingArguments

WORDS = ["<pad>", *["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "far", "away", "and", "then"]]
TOKENS = torch.tensor([[1, 2, 4, 6, 7, 8]])


def tiny_model(seed=0):
    """Its embedding and its head are tied."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": len(WORDS), "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def tiny_tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", chat_template="{{ messages[0].content }}")


def train(model, folder, callbacks=None, resume=None, **arguments):
    rows = torch.randint(1, len(WORDS), (24, 8), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [{"input_ids": row, "labels": row} for row in rows]
    defaults = {"per_device_train_batch_size": 4, "learning_rate": 0.02, "use_cpu": True, "disable_tqdm": True}
    trainer = Trainer(
        model,
        TrainingArguments(str(folder), **defaults | arguments),
        train_dataset=rows[:16],
        eval_dataset=rows[16:],
        processing_class=tiny_tokenizer(),
        callbacks=callbacks,
    )
    trainer.train(resume)
    return trainer


def mean_of(states):
    return {name: (sum(state[name].double() for state in states) / len(states)).float() for name in states[0]}


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)
