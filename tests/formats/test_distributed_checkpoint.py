"""What several ranks save with torch.distributed.checkpoint is averaged as the whole tensors that PyTorch loads."""

import contextlib
import io
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from tiny import contents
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

# RANKS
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
for step in (1, 2):
    torch.manual_seed(step)
    wide = distribute_tensor(torch.randn(3, 400, 701), mesh, [Shard(2)])
    dcp.save({"wide": wide, "frozen": columns}, checkpoint_id=f"{folder}/by-columns/step-{step}")
dist.barrier()
os._exit(0)  # an orderly exit sometimes aborts, once all is saved
"""


LOADER = """
import os
import sys
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

# RANKS
dist.init_process_group("gloo", store=dist.FileStore(folder + "/store", 3), rank=rank, world_size=3)
model = torch.nn.Sequential(torch.nn.Linear(800, 701), torch.nn.BatchNorm1d(701), torch.nn.Linear(701, 1))
fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
optimizer = torch.optim.Adam(model.parameters(), 0.5)
weights, slots = get_state_dict(model, optimizer)
state = {"model": weights, "optim": slots, "step": 0}
dcp.load(state, checkpoint_id=folder + "/build/mean")
set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
whole = {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in model.state_dict().items()}
moment = optimizer.state[model[0].weight]["exp_avg"].full_tensor()
torch.save([whole, moment, optimizer.param_groups[0]["lr"], state["step"]], f"{folder}/loaded-{rank}.pt")
dist.barrier()
os._exit(0)
"""


# The ranks are forked, so that PyTorch is imported once.
FORK = """
import torch._dynamo
count, folder = int(sys.argv[1]), sys.argv[2]
children = []
for rank in range(count):
    if not (child := os.fork()):
        break
    children.append(child)
else:
    sys.exit(any(os.wait()[1] for _ in children))
"""


def on_ranks(script, count, folder):
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script.replace("# RANKS", FORK), str(count), folder]
    with subprocess.Popen(command, env=loopback, start_new_session=True) as ranks:
        try:
            assert ranks.wait(300) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(ranks.pid, signal.SIGKILL)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return on_ranks(TRAINER, 2, tmp_path_factory.mktemp("fsdp"))


@pytest.fixture
def run(project, trained):
    project.manifest("sources: {run: run}\naverages: {mean: {from: run, output: build/mean.safetensors}}")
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
    assert bits(gathered(project, project / "build/best")["model"]) == bits(mean(project, 1, 3))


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


def averaged(project, keys="", source="run"):
    project.manifest(f"sources: {{run: {source}}}\naverages: {{mean: {{from: run, {keys}}}}}")
    return project.build()["mean"]


def test_the_average_resumes_on_another_number_of_ranks(project, run):
    assert averaged(project)["output"] == "build/mean"
    on_ranks(LOADER, 3, project.root)
    weights, moment, rate, step = torch.load(project / "loaded-2.pt")
    assert bits(weights) == bits(mean(project, 1, 2, 3))
    assert torch.equal(moment, gathered(project, run / "step-3")["optim"]["state"]["0.weight"]["exp_avg"])
    assert (rate, step) == (0.01, 3)


def test_the_optimizer_is_averaged_or_dropped(project, run):
    averaged(project, "optimizer: average")
    terms = [gathered(project, run / f"step-{step}")["optim"]["state"]["0.weight"]["exp_avg"] for step in (1, 2, 3)]
    moment = gathered(project, project / "build/mean")["optim"]["state"]["0.weight"]["exp_avg"]
    assert torch.equal(moment, (sum(term.double() for term in terms) / 3).float())
    averaged(project, "optimizer: drop, dtype: bfloat16")
    state = gathered(project, project / "build/mean")
    assert set(state) == {"model", "step", "loss"}
    assert bits(state["model"]) == bits(
        {name: t.bfloat16() if t.is_floating_point() else t for name, t in mean(project, 1, 2, 3).items()}
    )


@pytest.mark.parametrize("keys", ["", "running: true"])
def test_boxes_of_columns_are_written_back(project, trained, keys):
    averaged(project, keys, source=trained / "by-columns")
    first, second = (gathered(project, trained / f"by-columns/step-{step}") for step in (1, 2))
    expected = {**second, "wide": ((first["wide"].double() + second["wide"]) / 2).float()}
    assert bits(gathered(project, project / "build/mean")) == bits(expected)


def test_a_running_sum_alone_gives_the_same_bytes(project, run):
    averaged(project, "running: true")
    before = contents(project / "build/mean")
    for folder in (run, project / "build/mean"):
        shutil.rmtree(folder)
    project.build()
    assert contents(project / "build/mean") == before


def test_a_sum_that_was_kept_as_safetensors_goes_on_under_the_folders_name(project, run):
    expected = mean(project, 1, 2, 3)
    averaged(project, "running: true, output: build/mean.safetensors")
    shutil.rmtree(run / "step-1")
    project.manifest("sources: {run: run}\naverages: {mean: {from: run, running: true}}")
    assert "rename build/mean.safetensors.state to it" in project.failure()
    (project / "build/mean.safetensors.state").rename(project / "build/mean.state")
    project.build()
    assert bits(gathered(project, project / "build/mean")["model"]) == bits(expected)


def save_as_megatron(folder, value):
    extra = io.BytesIO()
    torch.save([value], extra)
    state = {
        "decoder.layers.mlp.weight": torch.full((2, 3), value, dtype=torch.bfloat16),
        "decoder.layers.mlp._extra_state/shard_0_1": extra,
        "optimizer.state.exp_avg.decoder.layers.mlp.weight": torch.full((2, 3), value),
        "optimizer.state.fp32_param.decoder.layers.mlp.weight": torch.full((2, 3), value),
    }
    dcp.save(state, checkpoint_id=folder, no_dist=True, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    torch.save({"iteration": int(value)}, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')


@pytest.mark.parametrize("keys, master", [("", 3), ("optimizer: average", 2)])
def test_megatrons_masters_are_no_weights(project, keys, master):
    for step in (1, 3):
        save_as_megatron(project.path(f"run/iter_{step:07}"), float(step))
    notices = " ".join(averaged(project, keys)["notices"])
    assert ("overwrite the average on a full resume" in notices) == (master == 3)
    names = ("decoder.layers.mlp.weight", "optimizer.state.fp32_param.decoder.layers.mlp.weight")
    state = {name: torch.zeros(2, 3) for name in names}
    dcp.load(state, checkpoint_id=project / "build/mean", no_dist=True)
    assert [tensor.unique().item() for tensor in state.values()] == [2, master]
    for name in ("common.pt", "metadata.json"):
        assert (project / "build/mean" / name).read_bytes() == (project / "run/iter_0000003" / name).read_bytes()
    project.run("export", "run", "-o", "out.safetensors")
    assert list(load_file(project / "out.safetensors")) == [names[0]]


def test_torchtitans_keys_are_kept(project):
    def state(value):
        slots = {"state.layers.0.weight.exp_avg": torch.full((2, 2), value), "param_groups.layers.0.weight.lr": value}
        rest = {"dataloader": {"dp_rank_0": b"x" * 5000}, "train_state": {"step": int(value)}}
        return {"layers.0.weight": torch.full((2, 2), value), "optimizer": slots, **rest}

    for step in (1, 3):
        dcp.save(state(float(step)), checkpoint_id=project.path(f"run/step-{step}"), no_dist=True)
    averaged(project)
    dcp.load(loaded := state(0.0), checkpoint_id=project / "build/mean", no_dist=True)
    assert loaded["layers.0.weight"].unique().item() == 2
    assert loaded["optimizer"]["state.layers.0.weight.exp_avg"].unique().item() == 3
    assert (loaded["optimizer"]["param_groups.layers.0.weight.lr"], loaded["train_state"]) == (3, {"step": 3})


def test_a_component_is_written_back(project):
    for step in (1, 3):
        save_as_megatron(project.path(f"run/step-{step}/actor"), float(step))
        torch.save({"head.weight": torch.full((2, 2), float(step))}, project / f"run/step-{step}/critic.pt")
    averaged(project)
    state = {"decoder.layers.mlp.weight": torch.zeros(2, 3)}
    dcp.load(state, checkpoint_id=project / "build/mean/actor", no_dist=True)
    assert state["decoder.layers.mlp.weight"].unique().item() == 2
    assert torch.load(project / "build/mean/critic.pt")["head.weight"].unique().item() == 2
    assert torch.load(project / "build/mean/actor/common.pt") == {"iteration": 3}
    torch.save({"iteration": 4}, project / "run/step-3/actor/common.pt")
    assert project.states() == {"mean": "built"}
