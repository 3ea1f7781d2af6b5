"""Files whose names leave open whether they are of one run. Their tensors decide."""

import numpy as np
import pytest
import tiny
from refusals import paste, suggestions
from safetensors.numpy import save_file

from ckptbuild import formats
from ckptbuild.storage import memo

OTHERS = pytest.mark.parametrize("other", [{"d": (2, 3)}, {"w": (2, 4)}, {"w": (2, 3), "more": (2, 3)}])


def save(project, name, shapes=None, **stored):
    tensors = {key: np.full(shape, len(name), np.float32) for key, shape in (shapes or {"w": (2, 3)}).items()}
    save_file(tensors, project.path(f"run/{name}.safetensors"), {k: str(v) for k, v in stored.items()} or None)


def declare(project, source="run", keys=""):
    project.manifest(f"sources:\n  run: {source}\nexports: {{a: {{from: run, format: safetensors, {keys}}}}}")


def taken(project, targets=None):
    (name,) = tiny.names((targets or project.build())["a"])
    return name.removesuffix(".safetensors")


@OTHERS
@pytest.mark.parametrize("source", ["run", "'run/*'"])
@pytest.mark.parametrize("clock", ["step", "epoch", "nothing"])
@pytest.mark.parametrize(
    "names",
    [
        ("generator", "discriminator"),
        ("small", "wide"),
        ("model_0", "model_1"),
        ("resnet18", "resnet34"),
        ("resnet18_epoch90", "resnet34_epoch100"),
        ("0/net", "1/net"),
    ],
)
def test_files_whose_tensors_differ_are_no_run(project, names, clock, source, other):
    save(project, names[0], **{clock: 90})
    save(project, names[1], other, **{clock: 100})
    declare(project, source)
    failure = project.failure()
    assert "their tensors differ" in failure
    assert [paste(project, line)["a"]["inputs"][0]["path"] for line in suggestions(failure)[:2]] == sorted(
        f"run/{name}.safetensors" for name in names
    )


def test_plain_names_of_one_model_are_ordered_by_their_stored_steps(project):
    for name, step in (("warm", 10), ("cooled", 30), ("hot", 20)):
        save(project, name, step=step)
    declare(project)
    assert taken(project) == "cooled"
    assert len(project.run("inspect", "run", "--json").json["series"]) == 1


@pytest.mark.parametrize(
    "names", [("student", "teacher"), ("online", "target"), ("netG", "netD"), ("seed1", "seed2"), ("run_a", "run_b")]
)
def test_a_word_for_a_role_or_a_setting_tells_models_apart_whose_tensors_are_alike(project, names):
    for step, name in enumerate(names, 5):
        save(project, name, step=step)
    declare(project)
    assert "nothing tells the order" in project.failure()


@pytest.mark.parametrize("keys", ["", "best: {metric: loss, mode: min}"])
@pytest.mark.parametrize(
    ("name", "shapes"), [("other", {"d": (2, 3)}), ("other_final", {"d": (2, 3)}), ("teacher", {})]
)
def test_another_model_beside_a_run_takes_no_place_in_it(project, name, shapes, keys):
    for epoch in (1, 2):
        save(project, f"net_epoch{epoch}", epoch=epoch, loss=1 / epoch)
    save(project, name, shapes, epoch=90, loss=0.1)
    declare(project, keys=keys)
    target = project.build()
    assert taken(project, target) == "net_epoch2"
    assert target["a"]["notices"] == [f"left out run/{name}.safetensors, which is not the run's model"]


def test_the_same_model_beside_a_run_takes_its_place_in_it(project):
    for name, epoch in (("net_epoch1", 1), ("net_epoch2", 2), ("interrupted", 3)):
        save(project, name, epoch=epoch)
    declare(project)
    assert taken(project) == "interrupted"


@pytest.mark.parametrize("step", ["seen", r"'_(\d+)'"])
def test_the_sources_step_does_not_make_one_run_of_two_models(project, step):
    for name, shapes, seen in (("G_1", None, 1), ("G_2", None, 2), ("D_1", {"d": (2,)}, 1), ("D_3", {"d": (2,)}, 3)):
        save(project, name, shapes, seen=seen)
    declare(project, f"{{path: run, step: {step}}}")
    assert [taken(project, paste(project, line)) for line in suggestions(project.failure())] == ["D_3", "G_2"]


@pytest.mark.parametrize(("pattern", "clock"), [("step_{}", "nothing"), ("model_{}", "step"), ("model_{}", "epoch")])
def test_a_model_may_grow_where_a_label_or_a_stored_value_says_what_the_number_is(project, pattern, clock):
    for number in (5, 6, 7):
        save(project, pattern.format(number), {"w": (number, 3)}, **{clock: number})
    declare(project)
    assert taken(project) == pattern.format(7)


def test_a_model_may_grow_where_the_source_says_what_the_number_is(project):
    for number in (7000, 30000):
        save(project, f"splat{number}", {"w": (number // 1000, 3)})
    declare(project)
    assert taken(project, paste(project, suggestions(project.failure())[-1])) == "splat30000"


def test_a_shell_does_not_put_them_in_an_order(project):
    for number in (7000, 30000):
        save(project, f"splat{number}", {"w": (number // 1000, 3)})
    job = ("average", "run/splat30000.safetensors", "run/splat7000.safetensors", "--last", 1, "-o", "out.safetensors")
    assert "their tensors differ" in project.run(*job, code=1).err
    assert taken(project, {"a": project.targets(*job, "--step", r"splat(\d+)")["average"]}) == "splat30000"


@pytest.mark.parametrize("related", [True, False])
def test_the_members_of_an_ensemble_are_no_run(project, related):
    random = np.random.default_rng(0)
    start = random.normal(size=(128, 128)) * related
    for index in range(3):
        save_file({"w": start + random.normal(size=start.shape)}, project.path(f"run/model_{index}.safetensors"))
    declare(project)
    if related:
        assert taken(project) == "model_2"
    else:
        assert "their weights are unrelated" in project.failure()


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("pattern", ["model_{}", "epoch_{}"])
def test_a_long_run_is_opened_only_at_its_ends_and_never_by_a_no_op(project, monkeypatch, pattern, stored):
    for number in range(100):
        save(project, pattern.format(number), **({"epoch": number} if stored else {}))
    opened, read = [], formats.read
    monkeypatch.setattr(memo, "SETTLING_NS", 0)
    monkeypatch.setattr(formats, "read", lambda entry: opened.append(entry.name) or read(entry))
    project.manifest("sources: {run: run}\naverages: {a: {from: run, last: 5}}")
    assert tiny.steps(project.build()["a"]) == [95, 96, 97, 98, 99]
    assert set(opened) == {f"{pattern.format(number)}.safetensors" for number in (0, 95, 96, 97, 98, 99)}
    opened.clear()
    assert project.states() == {"a": "fresh"}
    assert not opened
