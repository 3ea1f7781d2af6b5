"""Writes a run of random checkpoints, each with its format's own framework.

generate.py FOLDER MODEL DTYPE FORMAT COUNT
"""

import functools
import os
import random
import sys

import torch
from data import Data
from peers.frameworks import save


def transformer(vocabulary, width, layers):
    block = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    block |= {f"{name}_bias": shape[1:] for name, shape in block.items()}
    block |= {f"norm{index}": (width,) for index in range(4)}
    shapes = {f"h{layer}_{name}": shape for layer in range(layers) for name, shape in block.items()}
    return {"tokens": (vocabulary, width), "positions": (1024, width)} | shapes


def convnet(*widths):
    return {f"{index}.weight": (width, (3, *widths)[index], 3, 3) for index, width in enumerate(widths)}


MODELS = {
    "tiny": transformer(1000, 64, 2),
    "124M": transformer(50257, 768, 12),  # GPT-2
    "1B": transformer(50257, 2048, 18),
    "many": {f"t{index}": (16, 64) for index in range(5000)},
    "10k_tensors": {f"layers.{index}.weight": (16,) for index in range(10_000)},
    "100k_tensors": {f"layers.{index}.weight": (16,) for index in range(100_000)},
    "experts": {f"layers.{layer}.experts.{index}.weight": (64, 64) for layer in range(100) for index in range(200)},
    "tiny_convnet": convnet(16, 32),
    "convnet": convnet(*[64] * 5, *[128] * 4, *[256] * 4, *[512] * 4),  # the widths of ResNet-18
}

LLAMA_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
LLAMA_KEYS += ("num_key_value_heads", "tie_word_embeddings")
LLAMAS = {
    "tiny": (1000, 64, 192, 2, 4, 2, True),
    "135M": (49152, 576, 1536, 30, 9, 3, True),  # SmolLM2
    "360M": (49152, 960, 2560, 32, 15, 5, True),  # SmolLM2
    "1.1B": (32000, 2048, 5632, 22, 32, 4, False),  # TinyLlama
}


@functools.cache
def random_block(length, deviation, dtype):
    return torch.randn(length).mul_(deviation).to(dtype).repeat(2)


def apply_noise(operation, tensors, length, deviation):
    """Repeats one random block, from a new offset in each tensor. Drawing every value takes longer than saving it."""
    for tensor in tensors:
        values = random_block(length, deviation, tensor.dtype)[random.randrange(length) :]
        for part in tensor.detach().view(-1).split(length):
            operation(part, values[: len(part)])


def fill(tensors):
    apply_noise(torch.Tensor.copy_, tensors, 4_000_037, 0.02)


def move(tensors):
    """Changes each weight a little. The period is not that of `fill`, so the sums do not repeat."""
    apply_noise(torch.Tensor.add_, tensors, 3_000_017, 0.002)


def llama(name, dtype):
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**dict(zip(LLAMA_KEYS, LLAMAS[name], strict=True)))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.to_empty(device="cpu").tie_weights()
    fill(model.parameters())
    return model


def save_fine_tunes(model, paths):
    """A base, and then models in which each weight has moved from it."""
    model.save_pretrained(paths[0])
    base = [weight.data.clone() for weight in model.parameters()]
    for path in paths[1:]:
        for weight, start in zip(model.parameters(), base, strict=True):
            weight.data.copy_(start)
        move(model.parameters())
        model.save_pretrained(path)


def save_adapter(model, folder):
    """A base, and a LoRA adapter of rank 16 for all its linear layers."""
    from peft import LoraConfig, get_peft_model

    model.save_pretrained(f"{folder}/base")
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(f"{folder}/adapter")


def save_step(kind, state, step, path):
    if kind == "adam":
        slots = {index: {"exp_avg": t * 0.1, "exp_avg_sq": t * t} for index, t in enumerate(state.values())}
        torch.save({"model": state, "optimizer": {"state": slots, "param_groups": []}, "step": step}, path)
    elif kind == "channels_last":
        torch.save({name: t.contiguous(memory_format=torch.channels_last) for name, t in state.items()}, path)
    elif kind == "shards":
        from huggingface_hub import save_torch_state_dict

        os.mkdir(path)
        save_torch_state_dict(dict(state), path, max_shard_size=sum(t.nbytes for t in state.values()) // 100)
    else:
        save(kind, state, path)


def main(folder, data):
    os.makedirs(folder)
    torch.manual_seed(0)
    random.seed(0)
    dtype, paths = getattr(torch, data.dtype), [os.path.join(folder, os.path.basename(path)) for path in data.paths]
    if data.format == "llama":
        return save_fine_tunes(llama(data.model, dtype), paths)
    if data.format == "lora":
        return save_adapter(llama(data.model, dtype), folder)
    state = {name: torch.empty(shape, dtype=dtype) for name, shape in MODELS[data.model].items()}
    fill(state.values())
    if data.format in ("zero3", "dtensor"):
        from ranks import save_run

        return save_run(data.format, state, paths)
    for step, path in enumerate(paths, 1):
        move(state.values())
        save_step(data.format, state, step, path)


if __name__ == "__main__":
    main(sys.argv[1], Data(*sys.argv[2:5], int(sys.argv[5])))
