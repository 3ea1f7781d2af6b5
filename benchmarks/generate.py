"""Writes a run of random checkpoints, each with its format's own framework.

generate.py FOLDER MODEL DTYPE FORMAT COUNT
"""

import os
import sys

import torch
from huggingface_hub import save_torch_state_dict
from peers.frameworks import save
from ranks import save_run
from rows import SUFFIXES


def transformer(vocabulary, width, layers):
    block = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    block |= {f"{name}_bias": shape[1:] for name, shape in block.items()}
    block |= {f"norm{index}": (width,) for index in range(4)}
    shapes = {f"h{layer}_{name}": shape for layer in range(layers) for name, shape in block.items()}
    return {"tokens": (vocabulary, width), "positions": (1024, width)} | shapes


MODELS = {
    "tiny": transformer(1000, 64, 2),
    "124M": transformer(50257, 768, 12),  # GPT-2
    "1B": transformer(50257, 2048, 18),
    "many": {f"t{index}": (16, 64) for index in range(5000)},
    "experts": {f"layers.{layer}.experts.{index}.weight": (64, 64) for layer in range(100) for index in range(200)},
}

LLAMAS = {  # the shapes of SmolLM2
    "135M": {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9},
    "360M": {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 15},
}


def save_llamas(folder, sizes, dtype, count):
    """A base, and then models in which each weight has moved from it."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    heads = sizes["num_attention_heads"] // 3
    config = LlamaConfig(**sizes, vocab_size=49152, num_key_value_heads=heads, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    base = [weight.data.clone() for weight in model.parameters()]
    for step in range(1, count + 1):
        model.save_pretrained(f"{folder}/step-{step:04}")
        for weight, start in zip(model.parameters(), base, strict=True) if step < count else ():
            weight.data.copy_(torch.randn(weight.shape).mul_(0.002).add_(start))


folder, model, dtype, kind, count = sys.argv[1:]
os.makedirs(folder)
torch.manual_seed(0)
if kind == "llama":
    save_llamas(folder, LLAMAS[model], getattr(torch, dtype), int(count))
    sys.exit()
state = {name: torch.randn(shape).mul_(0.02).to(getattr(torch, dtype)) for name, shape in MODELS[model].items()}
if kind in ("zero3", "dtensor"):
    save_run(kind, state, [f"{folder}/step-{step:04}" for step in range(1, int(count) + 1)])
    sys.exit()
for step in range(1, int(count) + 1):
    for tensor in state.values():
        tensor.add_(torch.randn(tensor.shape[-1]), alpha=0.002)
    path = f"{folder}/step-{step:04}" + SUFFIXES.get(kind, "")
    if kind == "adam":
        slots = {index: {"exp_avg": t * 0.1, "exp_avg_sq": t * t} for index, t in enumerate(state.values())}
        torch.save({"model": state, "optimizer": {"state": slots, "param_groups": []}, "step": step}, path)
    elif kind == "shards":
        os.mkdir(path)
        save_torch_state_dict(dict(state), path, max_shard_size=sum(t.nbytes for t in state.values()) // 100)
    else:
        save(kind, state, path)
