"""Trains tiny models on several CPU ranks, which meet on loopback: `rank_runs.py FOLDER RANKS...`.

DeepSpeed leaves a run for each ZeRO stage, with what its own zero_to_fp32.py makes of each save. FSDP2 leaves a run
laid out as verl's. The ranks are forked once all is imported, which is most of the time that this takes.
"""

import contextlib
import os
import runpy
import sys
from pathlib import Path

os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile a faster all-reduce
STEPS = (1, 2)


class Net(torch.nn.Module):
    """No size divides by the ranks."""

    def __init__(self):
        super().__init__()
        self.embedding, self.frozen = torch.nn.Embedding(11, 5), torch.nn.Linear(5, 7)
        self.hidden, self.head = torch.nn.Linear(7, 5), torch.nn.Linear(5, 11, bias=False)
        self.gain = torch.nn.Parameter(torch.ones(1))
        self.head.weight = self.embedding.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("scale", torch.rand(5))
        self.register_buffer("seen", torch.tensor(2**40 + 1))

    def forward(self, tokens):
        return self.head(self.hidden(self.frozen(self.embedding(tokens))) * self.scale * self.gain).square().mean()


def llama():
    sizes = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 11, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True))


def zero(run, stage, model, loss, *, bf16=False, **settings):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [{"params": [weight for weight in trained if weight.ndim == rank]} for rank in (2, 1)]
    config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": bf16}}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000, **settings}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=0.05), config=config)
    torch.manual_seed(dist.get_rank())
    for step in STEPS:
        engine.backward(loss(engine, torch.randint(11, (2, 3))))
        engine.step()
        engine.save_checkpoint(run)
        if dist.get_rank() == 0:
            joined = runpy.run_path(f"{run}/zero_to_fp32.py")["get_fp32_state_dict_from_zero_checkpoint"](run)
            joined = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in joined.items()}
            torch.save(joined, f"expected/{run}-{step}.pt")


def fsdp(ranks):
    model, rank = llama(), dist.get_rank()
    fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    for step in STEPS:
        tokens = torch.randint(11, (2, 3))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        folder = Path(f"verl/global_step_{step}0/actor")
        folder.mkdir(parents=True, exist_ok=True)
        states = {"model": model.state_dict(), "optim": optimizer.state_dict()}
        for name, state in {**states, "extra_state": {"rng": torch.get_rng_state()}}.items():
            torch.save(state, folder / f"{name}_world_size_{ranks}_rank_{rank}.pt")
        whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
        if rank == 0:
            model.config.save_pretrained(folder / "huggingface")
            torch.save({"_num_yielded": step}, folder.parent / "data.pt")
            torch.save(whole, f"expected/verl-{step}.pt")


def placements(ranks):
    line, rank = init_device_mesh("cpu", (ranks,)), dist.get_rank()
    whole = {name: torch.rand(5, 7, 2) for name in ("rows", "columns", "copies")} | {"one": torch.rand(1, 3).bfloat16()}
    cuts = {"rows": Shard(0), "columns": Shard(1), "copies": Replicate(), "one": Shard(0)}
    states = {"placed": {name: distribute_tensor(whole[name], line, [cut]) for name, cut in cuts.items()}}
    whole["plain"] = states["placed"]["plain"] = torch.arange(3)
    meshes = {"hybrid": ((1, ranks), [Replicate(), Shard(0)]), "twice": ((ranks, 1), [Shard(1), Shard(0)])}
    for name, (shape, cut) in meshes.items():
        whole[name] = torch.rand(4, 5)
        states["placed"][name] = distribute_tensor(whole[name], init_device_mesh("cpu", shape), cut)
    whole["reversed"] = torch.rand(7)
    backwards = dist.DeviceMesh("cpu", list(reversed(range(ranks))))
    states["placed"]["reversed"] = distribute_tensor(whole["reversed"], backwards, [Shard(0)], src_data_rank=None)
    states["partial"] = {"w": DTensor.from_local(torch.ones(2, 2), line, [Partial()])}
    for name, state in states.items():
        os.makedirs(name, exist_ok=True)
        torch.save(state, f"{name}/model_world_size_{ranks}_rank_{rank}.pt")
    if rank == 0:
        torch.save(whole, "expected/placed.pt")


def train(rank, ranks):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    dist.init_process_group("gloo", f"file://{os.path.abspath('meeting')}", rank=rank, world_size=ranks)
    for stage in (1, 2, 3):
        torch.manual_seed(0)
        net = Net().bfloat16() if ranks == 2 else Net()
        zero(f"zero{stage}", stage, net, lambda net, tokens: net(tokens), bf16=ranks == 2, sub_group_size=40)
    torch.manual_seed(0)
    zero("llama", 3, model := llama(), lambda net, tokens: net(tokens, labels=tokens).loss)
    if rank == 0:
        model.config.save_pretrained("expected")
    for run in (fsdp, placements):
        torch.manual_seed(0)
        run(ranks)
    dist.barrier()


if __name__ == "__main__":
    for count in map(int, sys.argv[2:]):
        os.makedirs(f"{sys.argv[1]}/{count}/expected")
        with contextlib.chdir(f"{sys.argv[1]}/{count}"):
            torch.multiprocessing.start_processes(train, (count,), count, start_method="fork")
