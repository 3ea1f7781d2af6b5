"""An average of TensorFlow checkpoints restores wherever its newest input does."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_models import MODELS, X, contents, mean, same, tf1_run, train

v1 = tf.compat.v1


def average(project, keys=""):
    project.manifest(f"sources: {{run: run}}\naverages: {{mean: {{from: run, {keys}}}}}")
    project.build()
    return tf.train.latest_checkpoint(project / "build/mean")


@pytest.mark.parametrize("kind", MODELS)
def test_the_training_code_restores_it(project, kind):
    history = train(kind, project / "run")
    prefix = average(project)
    model, optimizer = MODELS[kind](compiled=True)
    step = tf.Variable(0, dtype=tf.int32)
    tf.train.Checkpoint(model=model, optimizer=optimizer, step=step).restore(prefix).assert_consumed()
    for variable, values in zip(model.trainable_variables, zip(*history, strict=True), strict=True):
        assert same(variable.numpy(), mean(values))
    assert step.numpy() == 30
    newest, result = contents(project / "run/ckpt-3"), contents(prefix)
    assert list(result) == list(newest)
    changed = [key for key in newest if not same(result[key], newest[key])]
    assert len(changed) == sum(
        np.dtype(variable.dtype if kind == "keras" else "f").kind == "f" for variable in model.variables
    )


@pytest.mark.parametrize("kind", MODELS)
def test_without_its_optimizer_it_restores_into_the_bare_model(project, kind):
    history = train(kind, project / "run")
    prefix = average(project, "optimizer: drop")
    model, _ = MODELS[kind]()
    tf.train.Checkpoint(model=model, step=tf.Variable(0)).restore(prefix).assert_consumed()
    assert same(model.trainable_variables[0].numpy(), mean([weights[0] for weights in history]))


def test_values_follow_the_formula_in_every_type(project):
    random = np.random.default_rng(0)
    types = ["float64", "float32", "bfloat16", "float16"]
    for step in (1, 2, 3):
        # Over two blocks, so that checksums are joined.
        floats = {name: tf.Variable(tf.cast(random.normal(size=(3, 100_001)), name)) for name in types}
        others = {"count": tf.Variable(2**30 + step), "mask": tf.Variable([step > 2]), "none": tf.Variable(tf.ones(0))}
        checkpoint = tf.train.Checkpoint(model=tf.train.Checkpoint(**floats, **others))
        checkpoint.write(project / f"run/ckpt-{step}")
    checkpoint.read(average(project)).assert_consumed()
    inputs = [contents(project / f"run/ckpt-{step}") for step in (1, 2, 3)]
    for name in types:
        assert same(floats[name].numpy(), mean([one[f"model/{name}/.ATTRIBUTES/VARIABLE_VALUE"] for one in inputs]))
    assert others["count"].numpy() == 2**30 + 3
    assert others["mask"].numpy().all()


def test_dtype_changes_only_the_floating_weights(project):
    inputs = tf1_run(project / "run")
    result = contents(average(project, "dtype: bfloat16"))
    assert same(
        result["dense/kernel"], mean([one["dense/kernel"] for one in inputs]).astype(tf.bfloat16.as_numpy_dtype)
    )
    assert same(result["dense/kernel/Adam"], inputs[-1]["dense/kernel/Adam"])


def test_what_is_not_a_weight_comes_from_the_newest(project):
    def state():
        return tf.train.Checkpoint(
            model=tf.train.Checkpoint(w=tf.Variable([0.0]), words=tf.Variable(["", ""])),
            iterator=iter(tf.data.Dataset.range(10)),
            table=tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0),
            generator=tf.random.Generator.from_seed(1),
            best_loss=tf.Variable(9.0),
            temperature=tf.Variable(0.0),
        )

    saved, restored = state(), state()
    for step in (1, 2, 3):
        for variable in (saved.model.w, saved.temperature, saved.best_loss):
            variable.assign_add(tf.ones_like(variable))
        saved.model.words.assign(["é" * 100 * step, "b"])
        saved.table.insert(tf.constant([step], tf.int64), [float(step)])
        saved.generator.normal([1])
        next(saved.iterator)
        saved.save(project / "run/ckpt")
    restored.restore(average(project)).assert_consumed()
    assert (restored.model.w.numpy(), restored.temperature.numpy(), restored.best_loss.numpy()) == (2, 2, 12)
    assert restored.model.words.numpy().tolist() == ["é".encode() * 300, b"b"]
    assert next(restored.iterator) == 3
    assert restored.table.lookup(tf.constant([1, 3], tf.int64)).numpy().tolist() == [1, 3]
    assert restored.generator.normal([1]) == saved.generator.normal([1])


def test_shards_and_slices_are_written_whole(project):
    random = np.random.default_rng(0)
    values = [random.normal(size=(70, 9, 5)).astype("f") for _ in range(2)]
    for step, value in enumerate(values, 1):
        policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=1500 * step)
        options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
        tf.train.Checkpoint(w=tf.Variable(value)).write(str(project / f"run/ckpt-{step}"), options)
    assert len(list(project.root.glob("run/ckpt-2.data-*"))) > 2
    w = tf.Variable(tf.zeros_like(values[0]))
    tf.train.Checkpoint(w=w).read(average(project)).assert_consumed()
    assert same(w.numpy(), mean(values))
    assert len(list(project.root.glob("build/mean/*.data-*"))) == 1


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_tf1_saver_restores_it_through_the_carried_graph(project, version, sharded):
    inputs = tf1_run(project / "run", write_version=version, sharded=sharded)
    prefix = average(project)
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph(f"{prefix}.meta", clear_devices=True).restore(session, prefix)
        restored = session.run({variable.op.name: variable for variable in v1.global_variables()})
    for name in ("dense/kernel", "dense/kernel/ExponentialMovingAverage", "moving_mean"):
        assert same(restored[name], mean([one[name] for one in inputs]))
    assert same(restored["embedding/part_1"], mean([one["embedding/part_1"] for one in inputs]))
    for name in ("global_step", "beta1_power", "dense/kernel/Adam_1", "embedding/part_0/Adam", "words"):
        assert same(restored[name], inputs[-1][name])


def test_a_state_file_from_another_machine_is_ignored_and_left_alone(project):
    inputs = tf1_run(project / "run")
    state = 'model_checkpoint_path: "/home/else/model-2"\nall_model_checkpoint_paths: "/home/else/model-9"\n'
    project.write("run/checkpoint", state)
    average(project)
    assert (project / "run/checkpoint").read_text() == state
    (project / "build/mean").rename(project / "moved")
    result = contents(tf.train.latest_checkpoint(project / "moved"))
    assert same(result["dense/kernel"], mean([one["dense/kernel"] for one in inputs]))


def test_the_stored_step_orders_checkpoints_whose_names_do_not(project):
    model, optimizer = MODELS["tf_keras"](compiled=True)
    for name in "cab":
        model.train_on_batch(X, X[:, :1])
        tf.train.Checkpoint(model=model).write(project / f"run/{name}")
    project.manifest("sources: {run: run}\naverages: {mean: {from: run, last: 2}}")
    inputs = project.build()["mean"]["inputs"]
    last = int(optimizer.iterations)
    assert [(one["path"], one["step"]) for one in inputs] == [("run/a", last - 1), ("run/b", last)]
