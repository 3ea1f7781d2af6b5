"""Files of old PyTorch versions, and those saved with no checksums. Judged by torch.load."""

import collections
import pickle
import types
import zipfile

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")

# How each version pickled a parameter.
PARAMETERS = {
    "0.3": lambda data: (nn.Parameter, (), (data, None, None, True, False)),
    "0.4": lambda data: (nn.Parameter, (data, True)),
    "1.0": lambda data: (torch._utils._rebuild_parameter, (data, True, collections.OrderedDict())),
}


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


def python2(version):
    """A pickle module that writes an OrderedDict as Python 2 did: as a call with a list of pairs."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, nn.Module):
                state = vars(value) | {
                    part: collections.OrderedDict(vars(value)[part]) for part in ("_parameters", "_buffers", "_modules")
                }
                return (*value.__reduce_ex__(2)[:2], state)
            if type(value) is collections.OrderedDict:
                return collections.OrderedDict, ([list(pair) for pair in value.items()],)
            return PARAMETERS[version](value.data) if type(value) is nn.Parameter else NotImplemented

    return types.SimpleNamespace(Pickler=Pickler, dump=pickle.dump, __name__="pickle")


def assert_mean(state):
    first, second = (network(seed).state_dict() for seed in range(2))
    expected = {name: ((first[name].double() + second[name].double()) / 2).to(first[name].dtype) for name in first}
    torch.testing.assert_close(dict(state), expected, rtol=0, atol=0)


@pytest.mark.parametrize("version", PARAMETERS)
def test_a_module_pickled_by_python_2_gives_its_weights(project, version):
    for seed in range(2):
        torch.save(network(seed), project.path(f"run/step-{seed}.pt"), python2(version), 2, False)
    project.run("average", "run", "-o", "mean.pt")
    assert_mean(torch.load(project / "mean.pt", weights_only=False).state_dict())
    project.run("export", "mean.pt", "-o", "weights.pt")
    assert_mean(torch.load(project / "weights.pt"))


def test_files_with_no_checksums_are_read_and_their_average_has_them(project):
    torch.serialization.set_crc32_options(False)
    try:
        for seed in range(2):
            torch.save(network(seed).state_dict(), project.path(f"run/step-{seed}.pt"))
    finally:
        torch.serialization.set_crc32_options(True)
    project.run("average", "run", "-o", "mean.pt")
    assert_mean(torch.load(project / "mean.pt"))
    assert zipfile.ZipFile(project / "mean.pt").testzip() is None


def test_one_checksum_of_zero_is_damage(project):
    torch.save(network(0).state_dict(), project / "in.pt")
    checksum = zipfile.ZipFile(project / "in.pt").getinfo("in/data/0").CRC.to_bytes(4, "little")
    (project / "in.pt").write_bytes((project / "in.pt").read_bytes().replace(checksum, bytes(4)))
    assert "fails its stored checksum" in project.run("export", "in.pt", "-o", "out.pt", code=1).err
