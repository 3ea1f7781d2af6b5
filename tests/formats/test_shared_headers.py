"""Files with the same header share what was parsed from it, and nothing else."""

import json

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ckptbuild import formats
from ckptbuild.errors import BadFile
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors import names


def read(path):
    return formats.read(Entry(str(path), path.name))


@pytest.fixture(params=[torch.save, save_file], ids=["torch", "safetensors"])
def pair(request, tmp_path):
    for step in (1, 2):
        request.param({"a.weight": torch.full((2, 3), step / 2), "step": torch.tensor(step)}, tmp_path / str(step))
    return tmp_path / "1", tmp_path / "2"


def test_each_has_its_own_tensors_and_stored_numbers(pair):
    first, second = map(read, pair)
    assert names.matching_names(first) is names.matching_names(second)
    for step, checkpoint in enumerate((first, second), 1):
        assert checkpoint.label == str(step)
        assert checkpoint.values["step"].number() == step
        assert checkpoint.items["a.weight"].tensor.load() == torch.full((2, 3), step / 2).numpy().tobytes()


def test_each_is_checked(pair):
    read(pair[0])
    pair[1].write_bytes(pair[1].read_bytes()[:-1])
    with pytest.raises(BadFile, match="truncated"):
        read(pair[1])


def test_a_changed_copy_shares_nothing(pair):
    checkpoint = read(pair[0])
    assert set(names.matching_names(checkpoint)) == {"a.weight", "step"}
    assert set(names.matching_names(checkpoint.with_items({"step": checkpoint.items["step"]}))) == {"step"}


def test_views_and_nested_numbers_are_of_their_own_file(tmp_path):
    for step in (1, 2):
        flat = torch.arange(8.0) * step
        torch.save({"a.weight": flat[:6].view(2, 3).T, "log": {"losses": [flat[7]]}}, tmp_path / str(step))
    for step, checkpoint in [(step, read(tmp_path / str(step))) for step in (1, 2)]:
        assert checkpoint.values["log"]["losses"][0].number() == 7 * step
        assert memoryview(checkpoint.items["a.weight"].tensor.load()).cast("f")[1] == 3 * step


def save_hdf5(path, step, name="dense", **storing):
    with h5py.File(path, "w") as file:
        file.create_group("layers/dense/vars").attrs["name"] = name
        file.create_dataset("layers/dense/vars/0", data=np.full((2, 3), step, "float32"), **storing)
        file["optimizer/vars/0"] = np.int64(-step)
    return path


def test_hdf5_files_that_differ_only_in_their_tensors_are_parsed_once(tmp_path):
    first, second = (read(save_hdf5(tmp_path / str(step), step)) for step in (1, 2))
    assert first.native.nodes is second.native.nodes
    for step, checkpoint in enumerate((first, second), 1):
        assert checkpoint.values == {"iterations": -step}
        assert checkpoint.items["layers/dense/vars/0"].tensor.load() == np.full(6, step, "float32").tobytes()


def test_an_hdf5_file_of_the_same_size_keeps_its_own_attributes(tmp_path):
    paths = [save_hdf5(tmp_path / name, 1, name) for name in ("first", "other")]
    assert paths[0].stat().st_size == paths[1].stat().st_size
    assert [read(path).native.nodes["layers/dense/vars"].attributes["name"].data for path in paths] == [
        b"first",
        b"other",
    ]


def test_chunked_hdf5_datasets_are_read_from_their_own_file(tmp_path):
    for step in (1, 2):
        checkpoint = read(save_hdf5(tmp_path / str(step), step, chunks=(1, 3)))
        assert checkpoint.items["layers/dense/vars/0"].tensor.load() == np.full(6, step, "float32").tobytes()


def test_two_shards_with_the_same_tree_may_not_both_hold_a_variable(tmp_path):
    shards = [save_hdf5(tmp_path / f"m_0000{step}.weights.h5", step).name for step in (0, 1)]
    index = {"metadata": {"total_size": 32}, "weight_map": {"/layers/dense/vars": shards}}
    (tmp_path / "m.weights.json").write_text(json.dumps(index))
    with pytest.raises(BadFile, match="and in another shard"):
        read(tmp_path / "m.weights.json")
