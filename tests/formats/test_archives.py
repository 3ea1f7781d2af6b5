"""Stable-Baselines3 zips and .nemo files are averaged into their like, with their other members."""

import gzip
import io
import os
import shutil
import tarfile
import zipfile

import gymnasium
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from tiny import steps

from ckptbuild import limits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

STEPS = (8, 16, 24)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, small = (
        tmp_path_factory.mktemp("baselines"),
        {"seed": 0, "batch_size": 4},
    )
    ppo = PPO("MlpPolicy", "CartPole-v1", n_steps=4, n_epochs=1, policy_kwargs={"net_arch": [4]}, **small)
    sac = SAC("MlpPolicy", "Pendulum-v1", learning_starts=4, buffer_size=50, policy_kwargs={"net_arch": [4]}, **small)
    for model in (ppo, sac):
        model.learn(24, CheckpointCallback(8, str(folder / type(model).__name__)))
    return folder


def build(project, keys=""):
    project.manifest(f"sources: {{run: run}}\naverages: {{mean: {{from: run, {keys}}}}}")
    return project.build()["mean"]


def mean(states):
    return {name: (sum(state[name].double() for state in states) / len(states)).float() for name in states[0]}


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def zipped(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize("optimizer", ["keep", "average", "drop"])
def test_stable_baselines_loads_the_average_and_learns_on(project, trained, algorithm, optimizer):
    run = shutil.copytree(trained / algorithm.__name__, project / "run")
    target = build(project, f"optimizer: {optimizer}")
    assert (target["output"], steps(target)) == ("build/mean.zip", list(STEPS))
    inputs = [algorithm.load(run / f"rl_model_{step}_steps.zip") for step in STEPS]
    model = algorithm.load(project / "build/mean.zip")
    assert_equal(model.policy.state_dict(), mean([one.policy.state_dict() for one in inputs]))
    if algorithm is SAC:
        assert_equal({"": model.log_ent_coef}, mean([{"": one.log_ent_coef} for one in inputs]))
    name = "policy.optimizer" if algorithm is PPO else "actor.optimizer"
    slots, *given = (one.get_parameters()[name]["state"] for one in (model, *inputs))
    if optimizer == "drop":
        assert not slots
    else:
        terms = given if optimizer == "average" else given[-1:]
        assert torch.equal(slots[0]["exp_avg"], mean([term[0] for term in terms])["exp_avg"])
    model.set_env(gymnasium.make("CartPole-v1" if algorithm is PPO else "Pendulum-v1"))
    model.learn(8)


def test_other_members_keep_their_bytes_and_count_as_input(project, trained):
    run = shutil.copytree(trained / "PPO", project / "run")
    build(project)
    newest, ours = zipped(run / "rl_model_24_steps.zip"), zipped(project / "build/mean.zip")
    assert [name for name in newest if newest[name] != ours[name]] == ["policy.pth"]
    with zipfile.ZipFile(run / "rl_model_24_steps.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (newest | {"system_info.txt": b"another"}).items():
            archive.writestr(name, content)
    build(project)
    assert zipped(project / "build/mean.zip") == ours | {"system_info.txt": b"another"}


def test_steps_are_read_from_the_archive_and_the_policy_is_exported(project, trained):
    for name, step in zip("cab", STEPS, strict=True):
        shutil.copy(trained / f"SAC/rl_model_{step}_steps.zip", project.path(f"saved/{name}.zip"))
    project.manifest("sources: {run: [saved/a.zip, saved/b.zip, saved/c.zip]}\naverages: {mean: {from: run}}")
    assert sorted(steps(project.build()["mean"])) == list(STEPS)
    project.run("export", trained / "SAC", "-o", "out.safetensors")
    assert_equal(load_file(project / "out.safetensors"), SAC.load(project / "saved/b.zip").policy.state_dict())


def state(value):
    return {"encoder.weight": torch.full((300, 1000), value), "encoder.bias": torch.full((3,), -value)}


def save_nemo(path, value, mode="w:", form="file"):
    """As NeMo's connector does: a folder's contents, added under `.`."""
    folder = path.parent / ".packing"
    (folder / "tokenizer").mkdir(parents=True)
    (folder / "model_config.yaml").write_text(f"at: {value}\n")
    (folder / "tokenizer" / ("long" * 30)).write_text("words")
    if form == "distributed":
        dcp.save(state(value), checkpoint_id=folder / "model_weights", no_dist=True)
        torch.save({"at": value}, folder / "model_weights/common.pt")
    for place in {"file": [""], "ranks": ["mp_rank_00", "mp_rank_01"]}.get(form, []):
        (folder / place).mkdir(exist_ok=True)
        torch.save(state(value * (1 + place.count("1"))), folder / place / "model_weights.ckpt")
    with tarfile.open(path, mode) as archive:
        archive.add(folder, arcname=".")
    shutil.rmtree(folder)


def tarred(path, mode="r:"):
    with tarfile.open(path, mode) as archive:
        return {info.name: info.isreg() and archive.extractfile(info).read() for info in archive}


@pytest.mark.parametrize("packing", ["", "gz"])
@pytest.mark.parametrize("running", ["false", "true"])
def test_a_nemo_file_is_written_back(project, packing, running):
    for step in (1, 3):
        save_nemo(project.path(f"run/asr-step={step}.nemo"), float(step), f"w:{packing}")
    target = build(project, f"running: {running}")
    assert (target["output"], steps(target)) == ("build/mean.nemo", [1, 3])
    newest, ours = (tarred(project / path, f"r:{packing}") for path in ("run/asr-step=3.nemo", "build/mean.nemo"))
    assert list(ours) == list(newest)
    assert [name for name in newest if newest[name] != ours[name]] == ["./model_weights.ckpt"]
    assert_equal(torch.load(io.BytesIO(ours["./model_weights.ckpt"])), state(2.0))
    before = (project / "build/mean.nemo").read_bytes()
    assert not packing or gzip.decompress(before)
    (project / "build/mean.nemo").unlink()
    if running == "true":
        shutil.rmtree(project / "run")
    project.build()
    assert (project / "build/mean.nemo").read_bytes() == before
    project.run("export", "build/mean.nemo" + ".state" * (running == "true"), "-o", "out.safetensors")
    assert_equal(load_file(project / "out.safetensors"), state(2.0))


def test_the_ranks_and_shards_in_a_nemo_file_are_written_back(project):
    for form in ("ranks", "distributed"):
        for step in (1, 3):
            save_nemo(project.path(f"{form}/step-{step}.nemo"), float(step), form=form)
        project.run("average", form, "-o", f"{form}.nemo")
        with tarfile.open(project / f"{form}.nemo") as archive:
            archive.extractall(project / "out", filter="data")
    assert_equal(torch.load(project / "out/mp_rank_01/model_weights.ckpt"), state(4.0))
    dcp.load(loaded := state(0.0), checkpoint_id=project / "out/model_weights", no_dist=True)
    assert_equal(loaded, state(2.0))
    assert torch.load(project / "out/model_weights/common.pt") == {"at": 3}
    assert "several state dicts" in project.run("export", "ranks.nemo", "-o", "out.pt", code=1).err


@pytest.mark.parametrize("packing", ["", "gz"])
def test_a_nemo_file_that_is_cut_anywhere_is_refused(project, packing):
    save_nemo(path := project.path("a.nemo"), 1.0, f"w:{packing}")
    if packing:
        cuts = [path.stat().st_size - 4, 300]
    else:
        with tarfile.open(path) as archive:
            cuts = [archive.getmembers()[-1].offset + more for more in (100, 0, -1000)]
    for size in cuts:
        os.truncate(path, size)
        assert "truncated" in project.run("export", path, "-o", "out.pt", code=1).err


def test_an_archive_past_a_limit_is_refused(project, monkeypatch):
    save_nemo(project / "a.nemo", 1.0)
    with tarfile.open(project / "long.nemo", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a" * (limits.TAR_HEADER_BYTES + 1)))
    assert "bytes in a tar header" in project.run("export", "long.nemo", "-o", "out.pt", code=1).err
    monkeypatch.setattr(limits, "MEMBERS", 3)
    assert "limit of 3 members" in project.run("export", "a.nemo", "-o", "out.pt", code=1).err
