"""Keras's sharded weights, which Keras itself writes and loads."""

import json

import keras
import numpy as np
import pytest

SHARD = 100 / 2**30  # the first layer's kernel and its bias do not fit in one


def model(seed):
    keras.utils.set_random_seed(0)
    made = keras.Sequential([keras.Input((6,)), keras.layers.Dense(4), keras.layers.BatchNormalization()])
    made.compile("adam", "mse")
    made.optimizer.build(made.trainable_variables)
    made.optimizer.iterations.assign(seed)
    made.set_weights([weight + seed / 8 for weight in made.get_weights()])
    return made


def save(project, name, seed):
    model(seed).save_weights(project.path(f"{name}.weights.json"), max_shard_size=SHARD)


def assert_is_mean(path, *seeds):
    loaded = model(0)
    loaded.load_weights(path)
    for weight, *inputs in zip(loaded.get_weights(), *(model(seed).get_weights() for seed in seeds), strict=True):
        np.testing.assert_array_equal(weight, np.mean(inputs, 0, np.float64).astype("f4"))
    return loaded


def refusal(project, name):
    return project.run("export", name, "-o", "refused.npz", code=1).err


@pytest.mark.parametrize("name", ["run/epoch_{}", "run/step-{}/model"])
def test_an_average_is_one_file_that_keras_loads(project, name):
    for step in (8, 9, 10):
        save(project, name.format(step), step)
    project.manifest("averages: {mean: {from: ./run, last: 2, optimizer: keep}}")
    project.build()
    record = json.loads((project / "ckptbuild.lock").read_text())["targets"]["mean"]
    assert [row["step"] for row in record["inputs"]] == [9, 10]
    assert int(assert_is_mean(project / "build/mean.weights.h5", 9, 10).optimizer.iterations) == 10


def test_the_parts_of_a_step_are_averaged_apart(project):
    for step in (1, 3):
        save(project, f"run/step-{step}/student", step)
        save(project, f"run/step-{step}/teacher", step + 4)
    project.run("average", "run", "-o", "mean")
    assert {path.name for path in (project / "mean").iterdir()} == {"student.weights.h5", "teacher.weights.h5"}
    assert_is_mean(project / "mean/student.weights.h5", 1, 3)
    assert_is_mean(project / "mean/teacher.weights.h5", 5, 7)


def test_no_shard_may_be_missing_or_pass_alone(project):
    save(project, "saved/m", 1)
    assert "name their index" in refusal(project, "saved/*.h5")
    for shard in sorted(project.root.glob("saved/*.h5")):
        assert "name their index, saved/m.weights.json" in refusal(project, shard)
        shard.rename(project / "away")
        assert f"{shard.name}: this file is missing" in refusal(project, "saved")
        (project / "away").rename(shard)


def test_an_index_that_is_still_growing_is_refused(project, monkeypatch):
    store = keras.src.saving.saving_lib.ShardedH5IOStore
    errors, create = [], store._create_new_shard_file

    def look_first(self):
        if self.current_shard_index:
            errors.append(refusal(project, "m.weights.json"))
        return create(self)

    monkeypatch.setattr(store, "_create_new_shard_file", look_first)
    save(project, "m", 1)
    assert errors
    assert all("total_size" in error for error in errors)


def test_a_whole_file_may_be_named_like_a_shard(project):
    model(1).save_weights(project / "epoch_00001.weights.h5")
    project.run("average", "epoch_00001.weights.h5", "-o", "mean.weights.h5")
    assert_is_mean(project / "mean.weights.h5", 1)
