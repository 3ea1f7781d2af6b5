"""`watch`, beside a trainer."""

import json
import os
import queue
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import pytest
import tiny
import torch

PATIENCE = 60


@contextmanager
def watching(project, *flags):
    """Yields a function that waits for a line with some text."""
    child, lines = project.spawn("watch", "--interval", 0.1, *flags, stderr=subprocess.STDOUT), queue.Queue()
    reader = threading.Thread(target=lambda: [lines.put(line) for line in child.stdout])
    reader.start()

    def wait_for(text):
        while text not in (line := lines.get(timeout=PATIENCE)):
            print(line)
            wait_for.skipped.append(line)

    wait_for.pid, wait_for.skipped = child.pid, []
    try:
        yield wait_for
    finally:
        child.send_signal(signal.SIGINT)
        code = child.wait(PATIENCE)
        reader.join()
    assert code == 130


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("flags", [[], ["--poll"]])
def test_it_waits_and_outlives_a_failure_and_a_bad_manifest(project, flags):
    manifest = "sources: {run: run}\naverages: {a: {from: run, last: 2}}"
    project.manifest(manifest)
    with watching(project, *flags) as wait_for:
        wait_for("a: waiting")
        tiny.save_run(project, [1, 3])
        wait_for("steps 1..3")
        tiny.save(project, "run/step-4.safetensors", float("nan"))
        wait_for("holds a NaN")
        assert tiny.value(project, "build/a.safetensors") == 2
        project.manifest(manifest.replace("last", "lats"))
        wait_for("did you mean 'last'?")
        tiny.save_run(project, [5])
        project.manifest(manifest.replace("2", "1"))
        wait_for("mean of step-5")
    assert tiny.value(project, "build/a.safetensors") == 5


def test_a_running_mean_has_all_that_a_rotating_trainer_saved(project):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    saved = []

    def summed():
        lock = project / "ckptbuild.lock"
        return len(json.loads(lock.read_text())["targets"]["a"]["inputs"]) if lock.exists() else 0

    def wait_until_summed(count):
        wait_until(lambda: summed() >= count)

    class Pace(TrainerCallback):
        """Stands in for the minutes between real saves. It may still be one save ahead of the build."""

        def on_save(self, args, state, control, model, **rest):
            saved.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
            wait_until_summed(len(saved) - 1)

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
    options = {"max_steps": 16, "save_steps": 2, "save_total_limit": 2, "learning_rate": 0.01, "use_cpu": True}
    arguments = TrainingArguments(project / "run", report_to=[], disable_tqdm=True, **options)
    project.manifest("sources: {run: run}\naverages: {a: {from: run, running: true}}")
    with watching(project) as wait_for:
        wait_for("a: waiting")
        Trainer(model, arguments, train_dataset=data, callbacks=[Pace()]).train()
        wait_until_summed(8)
    assert (len(saved), len(list((project / "run").glob("checkpoint-*")))) == (8, 2)
    for name, tensor in GPT2LMHeadModel.from_pretrained(project / "build/a").state_dict().items():
        assert torch.equal(tensor, (sum(state[name].double() for state in saved) / 8).float()), name


def test_a_notice_is_printed_once(project):
    project.manifest("sources: {run: run}\naverages: {a: {from: run, last: 1}}")
    tiny.save_run(project, [1, 2])
    tiny.save(project, "run/other.safetensors", 9)
    with watching(project) as wait_for:
        wait_for("mean of step-2")
        for step in (3, 4):
            tiny.save_run(project, [step])
            wait_for(f"mean of step-{step}")
    assert sum("other.safetensors" in line for line in wait_for.skipped) == 1


def test_a_running_mean_goes_on_while_a_command_is_busy(project):
    project.manifest("""
        sources: {run: run}
        averages: {a: {from: run, running: true}}
        commands: {slow: {run: 'touch began; until test -e go; do sleep 0.05; done; cp ${a} ${output}'}}
    """)
    tiny.save_run(project, [1])
    with watching(project) as wait_for:
        wait_until((project / "began").exists)
        for step in (2, 3, 4):
            tiny.save_run(project, [step])
            (project / f"run/step-{step - 1}.safetensors").unlink()
            wait_until(
                lambda name=f"step-{step}.": name.encode() in (project / "build/a.safetensors.state").read_bytes()
            )
        (project / "go").touch()
        wait_for("running mean of 4")
        wait_for("slow")
    assert tiny.value(project, "build/slow") == 2.5


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it lists a process's files through /proc")
def test_no_checkpoint_stays_open_between_builds(project):
    project.manifest("""
        sources: {run: run}
        averages: {a: {from: run, last: 1}}
        exports: {small: {from: run, format: safetensors, dtype: bfloat16}}
    """)

    def holds_none(pid):
        with suppress(FileNotFoundError):  # one was closed meanwhile
            return not any("step-" in os.readlink(link) for link in os.scandir(f"/proc/{pid}/fd"))

    with watching(project) as wait_for:
        for step in (1, 2, 3):
            tiny.save_run(project, [step])
            wait_for(f"bfloat16 of step-{step}")
            wait_until(lambda: holds_none(wait_for.pid))


def test_init_on_an_empty_folder_gives_a_manifest_to_watch(project):
    (project / "run").mkdir()
    assert "ckptbuild watch" in project.run("init", "run").err
    with watching(project) as wait_for:
        wait_for("waiting")
        tiny.save_run(project, [10])
        wait_for("built")
        tiny.save_run(project, [20])
        wait_for("steps 10..20")
    assert tiny.value(project, "build/last5.safetensors") == 15
