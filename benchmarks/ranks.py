"""Saves a model from two CPU ranks, which meet on loopback: as DeepSpeed ZeRO-3 does, or as verl does with FSDP2."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist

RANKS = 2


class Weights(torch.nn.Module):
    def __init__(self, state):
        super().__init__()
        for name, tensor in state.items():
            self.register_parameter(name, torch.nn.Parameter(tensor))

    def forward(self):
        return sum(weight.square().sum() for weight in self.parameters())


def zero3(state, paths):
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile a faster all-reduce
    model = Weights(state)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    for path in paths:
        engine.backward(engine())
        engine.step()
        engine.save_checkpoint(*os.path.split(path))


def dtensor(state, paths):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Weights(state), mesh=dist.init_device_mesh("cpu", (RANKS,)))
    for path in paths:
        os.makedirs(path, exist_ok=True)
        saved = {name: tensor.mul_(0.99) for name, tensor in model.state_dict().items()}
        torch.save(saved, f"{path}/model_world_size_{RANKS}_rank_{dist.get_rank()}.pt")


def run_rank(rank, meeting, kind, state, paths):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(RANKS)}
    os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)  # a fork has none of its parent's
    dist.init_process_group("gloo", f"file://{meeting}/ranks", rank=rank, world_size=RANKS)
    {"zero3": zero3, "dtensor": dtensor}[kind](state, paths)
    dist.barrier()


def save_run(kind, state, paths):
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.start_processes(run_rank, (meeting, kind, state, paths), RANKS, start_method="fork")
