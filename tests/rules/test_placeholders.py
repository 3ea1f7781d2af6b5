"""Models without their values, and patterns without a match."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

EMPTY = torch.zeros(0)
WRITERS = {
    "pt": torch.save,
    "safetensors": save_file,
    "npz": lambda state, path: np.savez(path, **{name: tensor.numpy() for name, tensor in state.items()}),
}
SMALL = {f"norm{layer}.{part}": torch.ones(4) for layer in range(3) for part in ("weight", "bias")}


@pytest.mark.parametrize("command", ["average", "export"])
@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("state", [{"a": EMPTY, "b": torch.zeros(0, 4)}, SMALL | {"fc.weight": EMPTY}])
def test_placeholders_are_refused(project, command, suffix, state):
    WRITERS[suffix](state, project / f"model.{suffix}")
    assert "ZeRO-3" in project.run(command, f"model.{suffix}", "-o", "out.safetensors", code=1).err


@pytest.mark.parametrize("command", ["average", "export"])
def test_a_few_empty_buffers_are_no_placeholders(project, command):
    torch.save(SMALL | {"observer.min_val": EMPTY, "pruned.weight": torch.zeros(0, 4)}, project / "model.pt")
    project.run(command, "model.pt", "-o", "out.safetensors")
    assert (project / "out.safetensors").exists()


@pytest.mark.parametrize("key", ["copy", "include", "exclude", "rename"])
def test_a_pattern_that_matches_nothing_is_a_notice(project, key):
    torch.save(SMALL, project / "model.pt")
    flags = [f"--{key}={pattern}{'=x' if key == 'rename' else ''}" for pattern in ("norm1", "nrom2")]
    said = project.run("average" if key == "copy" else "export", "model.pt", *flags, "-o", "out.pt").err
    assert f"'{key}' has the pattern 'nrom2', which matches no tensor" in said
    assert "norm1" not in said
