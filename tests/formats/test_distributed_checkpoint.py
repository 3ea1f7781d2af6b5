"""What several ranks save with torch.distributed.checkpoint is averaged as the whole tensors that PyTorch loads."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TRAINER = """
import os
import sys
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", store=dist.FileStore(folder + "/store", 2), rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
# Each half of the first weight is over a block long, and the last has too few rows for both ranks.
model = torch.nn.Sequential(torch.nn.Linear(800, 701), torch.nn.BatchNorm1d(701), torch.nn.Linear(701, 1))
fully_shard(model, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for step in (1, 2, 3):
    model(torch.randn(4, 800)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    weights, slots = get_state_dict(model, optimizer)
    state = {"model": weights, "optim": slots, "step": step, "loss": [0.1, 0.3, 0.2][step - 1]}
    dcp.save(state, checkpoint_id=f"{folder}/run/step-{step}")

weights, slots = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
dcp.save({**weights, "optimizer": slots}, checkpoint_id=folder + "/flat")
columns = distribute_tensor(torch.randn(3, 7, 5).bfloat16(), mesh, [Shard(1)])
dcp.save({"columns": columns, "turned": torch.randn(3, 4).t()}, checkpoint_id=folder + "/columns")
dist.barrier()
os._exit(0)  # an orderly exit sometimes aborts, once all is saved
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([sys.executable, "-c", TRAINER, str(rank), folder], env=loopback) for rank in (0, 1)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.fixture
def run(project, trained):
    project.manifest("sources: {run: run}\naverages: {mean: {from: run}}")
    return shutil.copytree(trained / "run", project / "run")


def gathered(project, folder):
    dcp_to_torch_save(folder, project / "gathered.pt")
    return torch.load(project / "gathered.pt")


def mean(project, *steps):
    """The formula of an average, on what PyTorch has gathered."""
    states = [gathered(project, project / f"run/step-{step}")["model"] for step in steps]
    return {
        name: (sum(s[name].double() for s in states) / len(steps)).float() if newest.is_floating_point() else newest
        for name, newest in states[-1].items()
    }


def bits(state):
    return {name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).numpy().tobytes()) for name, t in state.items()}


def test_an_fsdp_run_is_averaged_into_a_plain_state_dict(project, run):
    assert project.build()["mean"]["output"] == "build/mean.safetensors"
    model = torch.nn.Sequential(torch.nn.Linear(800, 701), torch.nn.BatchNorm1d(701), torch.nn.Linear(701, 1))
    model.load_state_dict(load_file(project / "build/mean.safetensors"))
    assert bits(model.state_dict()) == bits(mean(project, 1, 2, 3))


def test_best_reads_a_stored_score(project, run):
    project.manifest("sources: {run: run}\naverages: {best: {from: run, best: {count: 2, metric: loss, mode: min}}}")
    project.build()
    assert bits(load_file(project / "build/best.safetensors")) == bits(mean(project, 1, 3))


@pytest.mark.parametrize("name", ["flat", "columns"])
def test_an_export_is_the_whole_weights(project, trained, name):
    project.run("export", trained / name, "-o", "out.safetensors")
    expected = {key: value for key, value in gathered(project, trained / name).items() if key != "optimizer"}
    assert bits(load_file(project / "out.safetensors")) == bits(expected)


@pytest.mark.parametrize(
    "harm, fact",
    [
        (lambda step: (step / ".metadata").unlink(), "it has no .metadata"),
        (lambda step: os.truncate(step / ".metadata", 500), ".metadata: truncated"),
        (lambda step: (step / "__1_0.distcp").unlink(), "__1_0.distcp: this file is missing"),
        (lambda step: os.truncate(step / "__1_0.distcp", 500), "__1_0.distcp: truncated"),
    ],
)
def test_an_unfinished_step_is_left_out(project, run, harm, fact):
    harm(run / "step-3")
    project.build()
    assert bits(load_file(project / "build/mean.safetensors")) == bits(mean(project, 1, 2))
    assert fact in project.run("export", "run/step-3", "-o", "out.safetensors", code=1).err


def flip(path, tensor):
    content = bytearray(path.read_bytes())
    content[content.index(tensor.numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("rank, row", [(0, 0), (1, 700)])
def test_a_flipped_bit_in_a_weight_is_an_error(project, run, rank, row):
    flip(run / f"step-1/__{rank}_0.distcp", gathered(project, run / "step-1")["model"]["0.weight"][row])
    assert f"step-1/__{rank}_0.distcp: 'model.0.weight' fails its stored checksum" in project.failure()
    assert not (project / "build/mean.safetensors").exists()


def test_the_optimizer_of_an_older_step_is_not_read(project, run):
    expected = mean(project, 1, 2, 3)
    flip(run / "step-1/__0_0.distcp", gathered(project, run / "step-1")["optim"]["state"]["0.weight"]["exp_avg"][0])
    project.build()
    assert bits(load_file(project / "build/mean.safetensors")) == bits(expected)


def test_a_chunk_that_is_no_archive_is_an_error(project):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=project / "saved", no_dist=True)
    data = project / "saved/__0_0.distcp"
    data.write_bytes(bytes(data.stat().st_size))
    assert "a chunk of 'w': damaged" in project.run("export", "saved", "-o", "out.safetensors", code=1).err
