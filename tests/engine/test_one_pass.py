"""Stale targets that read the same checkpoints are made together."""

import os

import numpy as np
import pytest
from faults import content, copy_of, save
from safetensors.numpy import save_file

SWEEP = """
    averages:
      last: {from: SOURCE, last: '${k}', matrix: {k: [3, 5, 8, 10, 15, 20]}}
      ema: {from: SOURCE, method: ema, decay: '${d}', matrix: {d: [0.5, 0.6, 0.7, 0.8, 0.9, 0.95]}}
    exports:
      half: {from: SOURCE, format: npz, dtype: float16}
"""


@pytest.fixture
def stored(project):
    save(project, *range(1, 21), size=600_000)
    return sum(map(os.path.getsize, project.root.glob("run/*")))


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="it counts bytes as Linux does")
def test_a_sweep_reads_its_inputs_once_and_gives_the_bytes_of_separate_builds(project, stored, tmp_path):
    project.manifest(SWEEP.replace("SOURCE", "run/"))
    alone = copy_of(project, tmp_path / "alone")
    for name in alone.targets("status"):
        alone.run(name)
    before = bytes_read()
    project.build()
    assert bytes_read() - before < 1.1 * stored
    assert content(project / "build") == content(alone / "build")
    assert content(project / "ckptbuild.lock") == content(alone / "ckptbuild.lock")


@pytest.mark.parametrize(
    "keys",
    [
        "method: ema, decay: '${x}'",
        "method: weighted, weights: [-0.5, '${x}', 1]",
        "method: task_arithmetic, base: ./base.safetensors, scale: '${x}'",
        "method: ties, base: ./base.safetensors, density: '${x}'",
        "method: dare_ties, base: ./base.safetensors, density: '${x}'",
    ],
)
def test_averages_of_the_same_few_inputs_share_a_kernel_and_keep_their_bytes(project, tmp_path, keys):
    random = np.random.default_rng(0)
    base = random.normal(size=600_000)
    for name in ("base", "run/step-1", "run/step-2", "run/step-3"):
        weights = (base + 0.1 * random.normal(size=len(base))).astype("float16")
        weights[300_000], weights[-1] = -np.inf, -0.0  # so that only the first block has no special value
        save_file({"w": weights}, project.path(f"{name}.safetensors"))
    values = [round(0.1 * tenths, 1) for tenths in range(1, 11)]
    project.manifest(f"averages: {{a: {{from: run/, {keys}, matrix: {{x: {values}}}}}}}")
    alone = copy_of(project, tmp_path / "alone")
    alone.run("-j", "1")
    project.build()
    assert len(os.listdir(project / "build")) == 10
    assert content(project / "build") == content(alone / "build")


def test_a_sweep_fetches_its_inputs_once(project, stored, bucket, proxy):
    bucket.fill("run", project / "run")
    project.manifest(SWEEP.replace("SOURCE", f"'{bucket.url}/run'"))
    project.run()
    assert stored <= sum(len(request.span) for request in proxy.requests) < 1.1 * stored


def test_one_that_fails_does_not_take_the_others_with_it(project, stored):
    weights = {"w": np.full(600_000, np.nan, "float32"), "b": np.zeros(3, "float32")}
    save_file(weights, project / "run/step-12.safetensors")
    project.manifest(SWEEP.replace("SOURCE", "run/"))
    built = {name for name, state in project.states(code=1).items() if state == "built"}
    assert built == {"last@3", "last@5", "last@8", "half"} == {path.stem for path in project.root.glob("build/*")}
