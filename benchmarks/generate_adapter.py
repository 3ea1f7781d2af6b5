"""Writes a random Llama in FOLDER/base, and a LoRA adapter of rank 16 for all its linear layers in FOLDER/adapter.

generate_adapter.py FOLDER MODEL DTYPE
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
KEYS += ("num_key_value_heads", "tie_word_embeddings")
MODELS = {
    "360M": (49152, 960, 2560, 32, 15, 5, True),  # SmolLM2
    "1.1B": (32000, 2048, 5632, 22, 32, 4, False),  # TinyLlama
}

folder, name, dtype = sys.argv[1:4]
torch.manual_seed(0)
config = LlamaConfig(**dict(zip(KEYS, MODELS[name], strict=True)))
model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
model.save_pretrained(f"{folder}/base")
lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
get_peft_model(model, lora).save_pretrained(f"{folder}/adapter")
