"""Which files a path stands for, and in what order, where a first look would get it wrong."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tiny import save, save_run, steps, value


def average(project, *args):
    project.run("average", *args, "-o", "out.safetensors")
    return value(project, "out.safetensors")


def refusal(project, *args):
    return project.run(*args, "-o", "out.safetensors", code=1).err


def exported(project, path):
    project.run("export", path, "-o", "out.safetensors")
    (tensor,) = load_file(project / "out.safetensors").values()
    return tensor.flatten()[0].item()


def weights(number):
    return {"w": torch.full((2, 3), float(number))}


def test_dots_after_a_link_lead_up_from_where_it_leads(project):
    save(project, "big/base/m.safetensors", 7)
    save(project, "base/m.safetensors", 99)
    (project / "big/run").mkdir()
    os.symlink("big/run", project / "link")
    assert exported(project, "link/../base/m.safetensors") == 7


def test_an_average_in_the_run_is_no_input_even_when_the_records_are_gone(project):
    save_run(project, [1, 2, 9])
    project.run("average", "run", "--last", 2, "-o", "run/swa.safetensors")
    assert average(project, "run") == 4
    shutil.rmtree(project / ".ckptbuild")
    project.run("average", "run", "-o", "again.safetensors")
    assert value(project, "again.safetensors") == 4


@pytest.mark.parametrize("source", ["soup", "soup/*.safetensors"])
def test_what_a_job_made_from_elsewhere_is_an_input(project, source):
    save(project, "soup/third.safetensors", 9)
    for number, name in enumerate("ab", 1):
        save(project, f"{name}/step-1.safetensors", number)
        project.run("average", name, "-o", f"soup/{name}.safetensors")
    assert average(project, source) == 4


@pytest.mark.parametrize("path", ["model/model-00001-of-00002.safetensors", "model/*.safetensors", "model"])
def test_a_lone_shard_is_no_model(project, path):
    save(project, "model/model-00001-of-00002.safetensors", 1)
    assert "shard" in refusal(project, "export", path)


@pytest.mark.parametrize("name", ["exp{}/step-{}", "{}/model_{}", "{}/{}", "lr{}_epochs20/model_{}", "seed{}_step{}"])
def test_experiments_are_not_taken_for_one_run(project, name):
    for experiment in (1, 2, 3):
        for step in (100, 200, 300):
            save(project, f"runs/{name.format(experiment, step + experiment)}.safetensors", experiment)
    assert "3 series" in refusal(project, "average", "runs", "--last", 3)


def test_composer_counts_batches_within_an_epoch(project):
    for batch in (500, 1000, 1500):
        state = {"model": weights(batch), "timestamp": {"Timestamp": {"epoch": 0, "batch": batch}}}
        torch.save({"state": state}, project.path(f"run/ep0-ba{batch}-rank0.pt"))
    project.run("average", "run", "--last", 2, "-o", "out.pt")
    assert torch.load(project / "out.pt")["state"]["model"]["w"][0, 0] == 1250


def test_icefall_has_epochs_and_batches_in_one_order(project):
    batches = {f"epoch-{epoch}": 1000 * epoch for epoch in range(1, 7)} | {"checkpoint-5500": 5500}
    for name, batch in (batches | {"checkpoint-1500": 1500}).items():
        torch.save({"model": weights(batch), "batch_idx_train": batch}, project.path(f"exp/{name}.pt"))
    project.run("average", "exp", "--last", 2, "-o", "out.pt")
    assert torch.load(project / "out.pt")["model"]["w"][0, 0] == 5750
    assert exported(project, "exp") == 6000


def test_epochs_and_batches_are_not_compared_where_nothing_relates_them(project):
    save_run(project, [5, 6], "exp/epoch-{}.safetensors")
    save_run(project, [1500, 4500], "exp/checkpoint-{}.safetensors")
    assert "count different things" in refusal(project, "export", "exp")


@pytest.mark.parametrize("name", ["SmolLM2-135M-Instruct", "Llama-3.2-1B", "pythia-70m", "vit-base-patch16-224"])
def test_the_size_in_the_name_of_a_model_is_no_step(project, name):
    save(project, f"{name}/model.safetensors", 1)
    project.write(f"{name}/config.json", "{}")
    project.manifest(f"{{sources: {{base: {name}}}, exports: {{out: {{from: base, format: safetensors}}}}}}")
    assert steps(project.build()["out"]) == [None]


@pytest.mark.parametrize("name", ["vgg16", "resnet_50", "inception-2015-12-05"])
def test_one_numbered_file_does_not_hide_the_run_beside_it(project, name):
    save(project, f"run/{name}.safetensors", 99)
    save_run(project, [1, 2], "run/checkpoints/step-{}.safetensors")
    assert exported(project, "run") == 2


@pytest.mark.parametrize("stored", [True, False])
def test_a_shell_may_put_the_final_model_anywhere(project, stored):
    for step in (1, 2, 3):
        save(project, f"run/model_{step}.safetensors", step, step=step)
    save(project, "run/best.safetensors", 6, **({"step": 6} if stored else {}))
    save(project, "run/model_best.safetensors", 0, **({"step": 0} if stored else {}))
    paths = sorted(f"run/{path.name}" for path in (project / "run").iterdir())
    assert average(project, *paths, "--last", 2) == (4.5 if stored else 2.5)


def test_a_suggestion_is_a_glob_that_takes_later_saves_too(project):
    save_run(project, [10, 20], "run/vit_b16_iter_{}.safetensors")
    save_run(project, [10, 20], "run/vit_b16_iter_{}_ema.safetensors")
    assert "'run/vit_b16_iter_*[0-9].safetensors'" in refusal(project, "export", "run")


def test_a_suggestion_has_the_step_that_its_series_needs(project):
    for name in ("G_800", "G_1600", "D_800", "D_1600"):
        save(project, f"run/{name}.safetensors", int(name[2:]), iteration=1)
    assert r"'run/G_*.safetensors' --step 'G_(\d+)'" in refusal(project, "export", "run")
    assert average(project, "run/G_*.safetensors", "--step", r"G_(\d+)", "--last", 1) == 1600


@pytest.mark.parametrize("inner", ["checkpoints/step-{}", "resumed/checkpoints/step-{}", "ckpts/epoch{}/model"])
def test_a_series_in_a_folder_is_not_hidden_by_one_beside_the_folder(project, inner):
    save_run(project, [1, 2])
    save_run(project, [3, 4], f"run/{inner}.safetensors")
    assert "2 series" in refusal(project, "export", "run")


def test_the_best_may_lie_above_its_run_and_copies_below_it(project):
    save_run(project, [3], "run/best_epoch_{}.safetensors")
    save_run(project, [10, 11], "run/checkpoints/epoch_{}.safetensors")
    save_run(project, [10], "run/checkpoints/best/epoch_{}.safetensors")
    save_run(project, [1715900000], "run/checkpoints/export/{}/model.safetensors")
    assert average(project, "run") == 8


@pytest.mark.parametrize("job", ["average", "export"])
def test_the_ranks_of_a_llama_are_no_steps(project, job):
    save_run(project, [0, 1], "llama/consolidated.{:02}.safetensors")
    assert "parts of one run" in refusal(project, job, "llama")


@pytest.mark.parametrize("numbers", [("500", "1,000", "2,000"), ("900M", "1B", "1.5B"), ("900", "1k", "1.1k")])
def test_large_steps_may_be_written_for_people(project, numbers):
    for index, number in enumerate(numbers):
        save(project, f"run/step_{number}.safetensors", index)
    assert average(project, "run", "--last", 2) == 1.5


def test_a_target_sees_what_a_command_before_it_added_to_a_run_that_was_already_listed(project):
    save_run(project, [1, 2])
    save(project, "next.safetensors", 3)
    manifest = """
        sources: {run: run}
        exports:
          first: {from: run, format: safetensors}
        """
    project.manifest(manifest)
    project.build()
    more = """commands:
          train: {run: "cp next.safetensors run/step-3.safetensors; touch ${output}", needs: [first]}
        averages:
          newest: {from: [run], last: 1}
        """
    project.manifest(manifest + more)
    project.build("-j", 1, "first", "train", "newest")
    assert value(project, "build/newest.safetensors") == 3


@pytest.mark.parametrize("name", ["2024-05-17_{}steps", "20240517_{}", "2024-05-17-{:06}"])
def test_a_step_after_a_date_is_no_time_of_day(project, name):
    save_run(project, [1500, 2000, 2500, 3080], f"run/{name}.safetensors")
    assert average(project, "run", "--last", 2) == 2790
