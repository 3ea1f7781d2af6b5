"""Generated run folders whose true answer is known. Each job gives that answer, or a refusal that leads to it.

To try more of them: LAYOUT_SEEDS=3000 pytest tests/runs/test_run_layouts.py
"""

import json
import os
import random
import shutil
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file, save_file

pytestmark = pytest.mark.slow

# {step} and {epoch} are what they say, {count} counts saves, and {n} is any of the three.
STEMS = (
    *("step-{step}", "model_step{step}", "iter_{step}", "{step}steps", "global_step_{step}", "epoch_{epoch}"),
    *("{epoch}epoch", "ep{epoch}", "epoch={epoch}-step={step}", "e{epoch}_s{step}", "ep{epoch}-it{within}"),
    *("checkpoint_{epoch}_{step}", "checkpoint-{n}", "ckpt{n}", "model_{n}", "{n}", "net{n}", "snapshot.{n}"),
)
BEFORE = ("resnet50_", "gpt2-124M-", "lr0.001_", "bs32-", "seed1_", "vit_b16_224_", "2024-05-17_", "v2_", "a3f9c21d_")
AFTER = ("-loss{score:.3f}", "_{score:.4f}", "-loss={score:.2f}", "_lr1e-4", "_fp16", "_x4", "_{clock}")
PLACES = ("{}.safetensors", "{}.safetensors", "{}/model.safetensors", "checkpoints/{}.safetensors")
# How the paths of two series differ, and whether they are runs or the parts of one.
PAIRS = (
    *(("runs", f"{a}/{{}}", f"{b}/{{}}") for a, b in (("a", "b"), ("exp1", "exp2"), ("lr0.1", "lr0.01"), ("0", "1"))),
    ("runs", "2024-05-17_10-00-00/{}", "2024-05-18_09-30-00/{}"),
    *(("beside", f"{a}_{{}}", f"{b}_{{}}") for a, b in (("fold0", "fold1"), ("wd0.1", "wd0.2"), ("small", "wide"))),
    *(("parts", f"{a}_{{}}", f"{b}_{{}}") for a, b in (("G", "D"), ("actor", "critic"), ("rank0", "rank1"))),
    *(("parts", f"{{}}{a}", f"{{}}{b}") for a, b in (("", "_ema"), ("_net_G", "_net_D"), ("-rank0", "-rank1"))),
    ("parts", "{}", "ema/{}"),
)
JOBS = {
    "last": ("averages", {"last": 2, "at_least": 1}),
    "mean": ("averages", {}),
    "best": ("averages", {"best": {"metric": "loss", "mode": "min"}}),
    "export": ("exports", {"format": "safetensors"}),
}


class Saved(NamedTuple):
    path: str
    weight: float
    score: float


class Layout:
    """Writes a folder `run`. `series` has the checkpoints of each series in it, oldest first."""

    def __init__(self, project, seed):
        self.project, self.random = project, random.Random(seed)
        pick, chance = self.random.choice, self.chance
        self.stem = pick(BEFORE) * chance(0.3) + pick(STEMS) + pick(AFTER) * chance(0.3)
        self.place, self.width, self.first = pick(PLACES), pick((0, 0, 6)), pick((0, 1))
        self.stem = self.stem.replace("{n}", pick(("{step}", "{epoch}", "{count}")))
        self.length, self.stores = pick((10, 250, 391)), pick(((), (), ("step",), ("epoch",), ("step", "epoch")))
        self.kind, *forms = pick(PAIRS) if chance(0.35) else ("one", "{}")
        self.parts = [""]
        if self.kind == "one" and self.place.startswith("{}/") and chance(0.4):
            labelled = any(word in self.stem for word in ("step-", "_step", "epoch_", "iter_", "checkpoint-"))
            self.parts = ["generator/", "discriminator/"] if labelled else ["unet/", "unet_ema/"]
        self.within = 2 if "{within}" in self.stem else 1  # saves in an epoch
        self.log = self.kind == "one" and "loss" not in self.stem and self.within == 1 and chance(0.6)
        self.every = pick((1, 1, 2))
        self.count = self.random.randint(3, 9) * self.every * self.within
        self.scores = [score / 100 for score in self.random.sample(range(10, 99), 2 * self.count)]
        times = list(range(self.count))[:: -self.every][: pick((3, 4, 6))][::-1]
        self.series = []
        for index, form in enumerate(forms):
            own = times[:-1] if index and self.kind != "parts" and chance(0.5) else times
            self.series.append([self.save(self.name(form, time, index), time, index) for time in own])
        # A resumed run saves a step again. With a score in its names, the first save is still there.
        self.resumed = self.kind == "one" and "{score" in self.stem and not self.log and chance(0.3)
        if self.resumed:
            self.scores[times[-2] + self.count] = 1.5
            self.save(self.name(forms[0], times[-2], 1), times[-2], 1)
        self.source = self.spell()
        if self.log:
            self.write_log()

    @property
    def is_plain(self):
        return self.kind == "one" and not self.resumed

    def chance(self, share):
        return self.random.random() < share

    def moment(self, time):
        return {"step": (time + 1) * self.length, "epoch": time // self.within + self.first}

    def name(self, form, time, index=0):
        numbers = {**self.moment(time), "count": time // self.every + 1}
        numbers["within"] = (time % self.within + 1) * self.length
        padded = {key: str(number).zfill(self.width) for key, number in numbers.items()}
        clock = 1715900000 + 977 * time
        return self.place.format(form.format(self.stem.format(**padded, score=self.score(time, index), clock=clock)))

    def score(self, time, index=0):
        return self.scores[(time + index * self.count) % len(self.scores)]

    def save(self, name, time, index=0):
        weight, score = self.random.random(), self.score(time, index)
        stored = {key: self.moment(time)[key] for key in self.stores} | ({} if self.log else {"loss": score})
        for offset, part in enumerate(self.parts):
            path = self.project.path("run/" + name.replace("model.safetensors", f"{part}model.safetensors"))
            save_file({"w": np.full((2, 3), weight + offset)}, path, {k: str(v) for k, v in stored.items()} or None)
        return Saved("run/" + name.removesuffix("/model.safetensors"), weight, score)

    def spell(self):
        """Adds what lies around a run, and says how the source names it."""
        run, root = self.series[0], self.project.root
        how = self.random.choice(("folder", "folder", "glob", "list")[: 4 if self.kind == "one" else 3])
        self.spans = how == "glob" and self.kind in ("runs", "beside")
        if how == "list":
            return {"path": [saved.path for saved in run]}
        if self.kind == "one":
            for alias, saved in (("last", run[-1]), ("best", min(run, key=lambda saved: saved.score))):
                if self.chance(0.3):
                    spelling = self.random.choice((alias, f"model_{alias}", f"checkpoint-{alias}"))
                    copy = shutil.copytree if (root / saved.path).is_dir() else shutil.copy
                    to = "run/" + self.place.format(spelling).removesuffix("/model.safetensors")
                    self.random.choice((copy, os.symlink))(root / saved.path, root / to)
            if (
                self.stores and (self.within == 1 or "step" in self.stores) and not self.log and self.chance(0.2)
            ):  # it went on after its last numbered save
                run.append(self.save(self.place.format("final"), self.count))
            if self.chance(0.2):
                self.project.write("run/samples/000100.png", "an image")
        return {"path": "run" if how == "folder" else "run/*"}

    def write_log(self):
        """A row for each save or for each step. Its epochs may count from another start, and a resume repeats rows."""
        columns = self.random.choice((["step"], ["epoch"], ["step", "epoch"]))
        shift = 0 if "epoch" in self.stores or self.chance(0.7) else 1 - 2 * self.first
        if shift > 0 and len(self.series[0]) < self.count:
            shift = 0  # without an epoch 0, this is just what a run looks like before its newest save
        rows = [{**self.moment(time), "loss": self.score(time)} for time in range(self.count)]
        if columns == ["step"] and self.length == 10 and self.chance(0.5):
            known = {row["step"]: row for row in rows}
            noise = ({"step": step, "loss": round(self.random.random(), 2)} for step in range(1, max(known) + 1))
            rows = [known.get(row["step"], row) for row in noise]
        elif self.chance(0.2):
            rows = [*rows[:1], *({**row, "loss": 0.01} for row in rows[1:3]), *rows[1:]]
        cells = ([row[c] + shift * (c == "epoch") for c in columns] + [row["loss"]] for row in rows)
        lines = [[*columns, "loss"], *cells]
        self.project.write("log.csv", "".join(",".join(map(str, line)) + "\n" for line in lines))
        self.project.write("files.csv", "file,loss\n" + "".join(f"{s.path},{s.score}\n" for s in self.series[0]))
        self.source["metrics"] = "log.csv"

    def answer(self, job, run):
        chosen = {"last": run[-2:], "mean": run, "best": [min(run, key=lambda s: s.score)], "export": run[-1:]}[job]
        return pytest.approx([fmean(saved.weight for saved in chosen) + offset for offset in range(len(self.parts))])

    def build(self, job, source):
        """The weight of each part of the output, or the error."""
        section, keys = JOBS[job]
        for name in ("build", ".ckptbuild"):
            shutil.rmtree(self.project / name, ignore_errors=True)
        (self.project / "ckptbuild.lock").unlink(missing_ok=True)
        self.project.manifest(json.dumps({"sources": {"run": source}, section: {"out": {"from": "run", **keys}}}))
        if error := self.project.build(code=None)["out"].get("error"):
            return error
        files = (self.project / "build").rglob("*.safetensors")
        return sorted(float(tensor[0, 0]) for file in files for tensor in load_file(file).values())

    def settled(self, job, error):
        """What each remedy of a refusal gives."""
        sources = [yaml.safe_load(line)["run"] for line in error.splitlines() if line.startswith("    run: ")]
        if "'file'" in error:
            sources.append({**self.source, "metrics": "files.csv"})
        for source in sources:
            outcome = self.build(job, source)
            assert not isinstance(outcome, str), f"{job}: {error}\nand then {source}: {outcome}"
            yield outcome

    def check(self, job):
        """Whether it was refused."""
        outcome = self.build(job, self.source)
        whole = self.kind == "one" or (self.spans and job in ("mean", "best"))
        everything = self.answer(job, [saved for run in self.series for saved in run])
        if not isinstance(outcome, str):
            assert whole, f"{job}: it took several series for one"
            assert outcome == everything, f"{job}: a wrong result"
            return False
        outcomes = list(self.settled(job, outcome))
        assert all(self.answer(job, run) in outcomes for run in self.series), f"{job}: nothing settles {outcome}"
        return True


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("LAYOUT_SEEDS", "60"))), 691, 1304, 2033, 2048}))
def test_each_job_gives_the_answer_or_a_refusal_that_leads_to_it(project, seed):
    layout = Layout(project, seed)
    for job in JOBS:
        if job != "export" or len(layout.parts) == 1:
            refused = layout.check(job)
            # One series that says its step or its epoch leaves no doubt about its order.
            assert not (refused and layout.is_plain and job != "best"), layout.build(job, layout.source)
