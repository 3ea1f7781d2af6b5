"""Slim TensorFlow checkpoints, and TensorFlow's weights under their export names."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from safetensors.numpy import load_file
from tensorflow_models import MODELS, X, contents, same, step, tf1_run, train

v1 = tf.compat.v1


def manifest(project, keys="", format="tf_checkpoint", source="run"):
    project.manifest(f"sources: {{run: {source}}}\nexports: {{slim: {{from: run, format: {format}, {keys}}}}}")


def export(project, keys="", format="tf_checkpoint", source="run"):
    manifest(project, keys, format, source)
    output = project / project.build()["slim"]["output"]
    return tf.train.latest_checkpoint(output) if format == "tf_checkpoint" else load_file(output)


@pytest.mark.parametrize("kind", MODELS)
def test_a_slim_checkpoint_has_every_weight_and_no_slot(project, kind):
    newest = train(kind, project / "run")[-1]
    prefix = export(project)
    model, _ = MODELS[kind]()
    tf.train.Checkpoint(model=model).restore(prefix).assert_consumed()
    assert all(same(variable.numpy(), value) for variable, value in zip(model.trainable_variables, newest, strict=True))
    assert len(contents(prefix)) == len(model.variables) + 2  # the graph and the count of saves
    assert contents(prefix).keys() < contents(project / "run/ckpt-3").keys()


def test_a_slim_keras_checkpoint_suits_a_model_compiled_with_frozen_layers(project):
    newest = train("keras", project / "run")[-1]
    model, _ = MODELS["keras"]()
    model.layers[0].trainable = False
    model.compile("adam", "mse")
    step(model, model.optimizer)
    tf.train.Checkpoint(model=model).restore(export(project)).expect_partial()
    assert same(model.layers[0].kernel.numpy(), newest[0])
    assert same(model.layers[2].kernel.numpy(), newest[-2])


def test_a_slim_checkpoint_keeps_the_models_own_state_and_not_the_trainers(project):
    def model(seed):
        return tf.train.Checkpoint(
            w=tf.Variable([float(seed)]),
            noise=tf.random.Generator.from_seed(seed),
            words=tf.Variable(["x" * seed]),
            loss=tf_keras.metrics.Mean(),
        )

    tf.train.Checkpoint(model=model(1), data=iter(tf.data.Dataset.range(3))).save(project / "run/ckpt")
    restored = model(2)
    tf.train.Checkpoint(model=restored).restore(export(project)).assert_consumed()
    assert restored.words.numpy().tolist() == [b"x"]
    assert list(export(project, format="safetensors", keys="output: flat.safetensors")) == ["model/w"]


def test_an_excluded_weight_leaves_the_graph_too(project):
    newest = train("module", project / "run")[-1]
    model, _ = MODELS["module"]()
    status = tf.train.Checkpoint(model=model).restore(export(project, "exclude: [bias]")).expect_partial()
    assert same(model.optimizer.momentum.numpy(), newest[1])
    assert model.bias.numpy() == 0.5
    with pytest.raises(AssertionError, match="not bound"):
        status.assert_existing_objects_matched()


@pytest.mark.parametrize("kind", MODELS)
def test_the_optimizer_can_be_kept(project, kind):
    train(kind, project / "run")
    model, optimizer = MODELS[kind](compiled=True)
    tf.train.Checkpoint(model=model, optimizer=optimizer).restore(
        export(project, "optimizer: keep")
    ).assert_existing_objects_matched().expect_partial()
    assert optimizer.iterations.numpy() == 4


def test_keras_weights_are_named_by_a_path_that_avoids_the_optimizer(project):
    newest = train("keras", project / "run")[-1]
    tensors = export(project, format="safetensors")
    assert len(tensors) == 8
    assert not [name for name in tensors if "optimizer" in name or "ATTRIBUTES" in name]
    assert all(any(same(tensor, value) for tensor in tensors.values()) for value in newest)
    own_names = export(project, "include: ['batch_normalization[^/]*/gamma']", format="safetensors")
    assert [same(tensor, newest[2]) for tensor in own_names.values()] == [True]


def test_weights_that_only_an_optimizer_leads_to_are_weights(project):
    model, optimizer = MODELS["keras"](compiled=True)
    tf.train.Checkpoint(optimizer=optimizer).save(project / "run/ckpt")
    tensors = export(project, format="safetensors")
    for index, variable in enumerate(model.trainable_variables):
        assert same(tensors.pop(f"optimizer/_trainable_variables/{index}"), variable.numpy())
    assert not tensors


@pytest.mark.parametrize(
    ("keys", "extra"),
    [
        ("", ["moving_mean", "dense/kernel/ExponentialMovingAverage"]),
        ("variables: trainable", []),
        ("variables: model", ["moving_mean"]),
    ],
)
def test_tf1_variables(project, keys, extra):
    tf1_run(project / "run")
    slim, newest = contents(export(project, keys)), contents(project / "run/model-3")
    assert set(slim) == {"dense/kernel", "embedding", *extra}
    assert all(same(slim[name], newest[name]) for name in slim)
    assert not list(project.root.glob("build/slim/*.meta"))


def test_tf1_slots_of_every_optimizer_are_left_out(project):
    names = ["Adam", "Adagrad", "Adadelta", "Ftrl", "RMSProp", "ProximalAdagrad"]
    optimizers = [getattr(v1.train, f"{name}Optimizer")(0.1) for name in names]
    optimizers += [v1.train.MomentumOptimizer(0.1, 0.9), v1.train.AdamOptimizer(name="mine")]
    with tf.Graph().as_default(), v1.Session() as session:
        weights = {"w", "attention/v", "Adam/kernel", "w/g", "Momentum"}
        loss = sum(tf.reduce_sum(v1.get_variable(name, (2,))) for name in sorted(weights))
        for optimizer in optimizers:
            optimizer.minimize(loss)
        with v1.variable_scope("OptimizeLoss"):
            v1.train.AdamOptimizer().minimize(loss)
        with tf.name_scope("training"):
            tf_keras.optimizers.legacy.Adam().get_updates(loss, v1.trainable_variables())
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(project.path("run/model")))
    assert set(contents(export(project))) == weights


def test_variables_of_an_average(project):
    tf1_run(project / "run")
    project.manifest("""
        sources: {run: run}
        averages: {mean: {from: run, optimizer: drop}}
        exports: {slim: {from: mean, format: tf_checkpoint, variables: trainable}}
    """)
    project.build()
    assert set(contents(project / "build/slim")) == {"dense/kernel", "embedding"}
    assert project.states() == {"mean": "fresh", "slim": "fresh"}
    assert str(project.root) not in (project / "ckptbuild.lock").read_text()


def test_a_graph_with_unknown_operations_still_lists_its_variables(project):
    tf1_run(project / "run")
    graph = v1.MetaGraphDef.FromString((project / "run/model-3.meta").read_bytes())
    graph.graph_def.node.add(name="sum", op="HorovodAllreduce")
    graph.collection_def["model_variables"].node_list.value.append("global_step:0")  # as the oldest graphs list them
    (project / "other.meta").write_bytes(graph.SerializeToString())
    slim = contents(export(project, "variables: model, meta: other.meta"))
    assert set(slim) == {"dense/kernel", "embedding", "global_step"}


def test_a_listed_variable_that_the_checkpoint_lacks_is_an_error(project):
    tf1_run(project / "run")
    with tf.Graph().as_default():
        v1.get_variable("dense/kernel", (3, 2))
        v1.get_variable("dense/absent", (2,))
        v1.train.export_meta_graph(str(project / "other.meta"))
    manifest(project, "variables: trainable, meta: other.meta")
    assert "dense/absent" in project.failure()


def test_a_graph_function_lists_the_variables_and_is_an_input(project):
    tf1_run(project / "run")
    project.write("shapes.py", "SHAPES = {'dense/kernel': (3, 2)}")
    project.write(
        "graph.py",
        """
        import tensorflow.compat.v1 as tf
        from shapes import SHAPES

        def build():
            for name, shape in SHAPES.items():
                tf.get_variable(name, shape)
            tf.get_variable("embedding", (2, 130), partitioner=tf.fixed_size_partitioner(2, axis=1))
            tf.add_to_collection("model_variables", tf.get_variable("moving_mean", (2,), trainable=False))
        """,
    )
    assert set(contents(export(project, "graph: 'graph.py:build', variables: trainable"))) == {
        "dense/kernel",
        "embedding",
    }
    assert [path.name for path in (project / "build").iterdir()] == ["slim"]
    assert project.states() == {"slim": "fresh"}
    project.write("shapes.py", "SHAPES = {'dense/absent': (3, 2)}")
    assert "it lacks the graph's variable 'dense/absent'" in project.failure()


@pytest.mark.parametrize("content", [None, b"meta_info_def {\n}", b"\x0a\x7f\x00"])
def test_a_missing_or_damaged_meta_is_named(project, content):
    tf1_run(project / "run")
    meta = project / "run/model-3.meta"
    meta.write_bytes(content) if content else meta.unlink()
    manifest(project, "variables: trainable")
    assert project.failure().startswith("run/model-3.meta: ")


def test_torch_weights_become_a_checkpoint_that_a_saver_restores(project):
    import torch

    state = {
        "a.weight": torch.tensor(X).T,
        "half": torch.tensor([1.5, -2], dtype=torch.bfloat16),
        "mask": torch.tensor([True, False]),
        "count": torch.tensor(2**40),
        "empty": torch.zeros(0, 3),
        **{f"many.{index}": torch.tensor([index]) for index in range(2100)},  # several blocks of the index
    }
    state["tied"] = state["a.weight"]
    torch.save(state, project / "model.pt")
    prefix = export(project, """prefix: 'ü "1"'""", source="model.pt")
    assert prefix.endswith('ü "1"')
    result = contents(prefix)
    assert set(result) == set(state)
    for name, tensor in state.items():
        assert (f"torch.{result[name].dtype}", result[name].shape) == (str(tensor.dtype), tensor.shape)
        assert np.array_equal(result[name].astype("d"), tensor.double().numpy())
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.get_variable("a.weight", (3, 4))
        v1.train.Saver().restore(session, prefix)
        assert same(session.run(weight), X.T)
