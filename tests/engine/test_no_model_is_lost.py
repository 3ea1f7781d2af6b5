"""Random histories of a project, after each step of which no model may be lost.

Each save has a 1 in a place of its own, so any output shows which saves it was made from. The judge reads only that.
"""

import hashlib
import itertools
import os
import random
import shutil
from typing import NamedTuple

import numpy as np
import pytest
import yaml
from safetensors.numpy import load, save_file

pytestmark = pytest.mark.slow

PLACES = 128
# The last ones reach outputs that were made from each other, and a lock that lags behind an output.
SEEDS = range(int(count)) if (count := os.environ.get("CKPTBUILD_TEST_SEEDS")) else [0, 1, 2, 7, 236, 274, 401, 445]
EVALUATE = f"tail -c {4 * PLACES} ${{checkpoint}} | md5sum | tr -cd 0-9 | cut -c1-4"
RECIPES = {
    "window": [{"last": 2}, {"last": 3}, {"last": 2, "method": "linear"}],
    "best": [
        {"best": {"metric": "loss", "mode": mode, "count": n}} for mode, n in (("min", 1), ("min", 2), ("max", 1))
    ],
    "running": [{"running": True}, {"running": True, "dtype": "float64"}, {"running": True, "method": "ema"}],
    "greedy": [{"method": "greedy", "evaluate": EVALUATE, "mode": mode} for mode in ("min", "max")],
    "export": [{"dtype": "float16"}, {"dtype": "float64"}],
    "command": [{"run": "cat INPUT > ${output}"}, {"run": "cp INPUT ${output}"}],
}


class Save(NamedTuple):
    path: str
    step: int
    loss: float


class Target:
    def __init__(self, kind, name, upstream=None):
        self.kind, self.name, self.output, self.upstream, self.keys = kind, name, name, upstream, RECIPES[kind][0]

    def recipe(self):
        return ((self.kind, RECIPES[self.kind].index(self.keys)), *(self.upstream.recipe() if self.upstream else ()))

    def declaration(self):
        keys = self.keys | {"output": f"build/{self.output}.safetensors"}
        if self.kind == "command":
            return "commands", keys | {"run": keys["run"].replace("INPUT", f"${{{self.upstream.name}}}")}
        origin = {"from": self.upstream.name if self.upstream else "run"}
        return "exports" if self.kind == "export" else "averages", keys | origin


def saves_in(data):
    return frozenset(np.flatnonzero(load(data)["w"]).tolist())


def soup_score(saves):
    weights = np.zeros(PLACES, "<f4")
    weights[list(saves)] = 1 / len(saves)
    return int("".join(filter(str.isdigit, hashlib.md5(weights.tobytes()).hexdigest()))[:4])


class History:
    def __init__(self, project, seed):
        self.project, self.random = project, random.Random(seed)
        self.saves, self.present, self.steps = [], {"a": [], "b": []}, {"a": 0, "b": 0}
        self.run, self.manifest, self.locks, self.names = "a", "ckptbuild", [], 0
        self.makers = {}  # for each path and its bytes, the recipes and runs that have given them
        self.targets = []
        for kind in self.random.sample(["window", "best", "running", "greedy"], 2):
            self.targets.append(Target(kind, kind))
            for follower in self.random.sample(["export", "command"], self.random.randrange(3)):
                self.targets.append(Target(follower, f"{kind}_{follower}", self.targets[-1]))
        for run in "aaabbb":
            self.save(run)

    def save(self, run, step=None):
        self.steps[run] += step is None
        step, loss = step or self.steps[run], self.random.randrange(1, 99) / 100
        save = Save(f"runs/{run}/step={step}-loss={loss:.2f}.safetensors", step, loss)
        save_file({"w": np.eye(PLACES, dtype="float32")[len(self.saves)]}, self.project.path(save.path))
        self.present[run].append(len(self.saves))
        self.saves.append(save)

    def delete(self, place):
        save = self.saves[self.present[self.run].pop(place)]
        (self.project / save.path).unlink()
        return save

    def rotate(self):
        self.save(self.run)
        while len(self.present[self.run]) > 3:
            self.delete(0)

    def rewrite(self):
        if self.present[self.run]:
            self.save(self.run, self.delete(-1).step)

    def thin(self):
        if present := self.present[self.run]:
            self.delete(self.random.randrange(len(present)))

    def archive(self):
        while self.present[self.run]:
            self.delete(0)

    def touch(self):
        for path in [*self.project.root.glob("runs/*/*"), *self.project.root.glob("build/*")]:
            path.touch()

    def move(self):
        self.project.root = self.project.root.rename(f"{self.project.root}-")

    def forget(self):
        shutil.rmtree(self.project / ".ckptbuild", ignore_errors=True)

    def edit(self):
        target = self.random.choice(self.targets)
        target.keys = self.random.choice(RECIPES[target.kind])

    def rename_target(self):
        self.names += 1
        self.random.choice(self.targets).name = f"target{self.names}"

    def rename_output(self):
        target = self.random.choice(self.targets)
        target.output = target.output.removesuffix("_") if target.output.endswith("_") else f"{target.output}_"

    def swap_outputs(self):
        one, other = self.random.choices(self.targets, k=2)
        one.output, other.output = other.output, one.output

    def switch_run(self):
        self.run = "b" if self.run == "a" else "a"

    def switch_manifest(self):
        self.manifest = "other" if self.manifest == "ckptbuild" else "ckptbuild"

    def restore_lock(self):
        if self.locks:
            (self.project / f"{self.manifest}.lock").write_bytes(self.random.choice(self.locks))

    def files(self):
        return {path.name: path.read_bytes() for path in self.project.root.glob("build/*") if ".state" not in path.name}

    def command(self, *words):
        """Run it, and check that each output that it replaced or removed could go."""
        manifest = {"vars": {"exp": "a"}, "sources": {"run": "runs/${exp}"}}
        for target in self.targets:
            section, keys = target.declaration()
            manifest.setdefault(section, {})[target.name] = keys
        self.project.write(f"{self.manifest}.yaml", yaml.safe_dump(manifest))
        before = self.files()
        outcome = self.project.run(
            *words, "-f", f"{self.manifest}.yaml", "--set", f"exp={self.run}", "--json", code=None
        )
        print(*words, outcome.code, outcome.err)
        assert outcome.code in (0, 1) and "a fault in ckptbuild" not in outcome.out, outcome.out
        after, states = self.files(), {row["name"]: row["state"] for row in outcome.json.get("targets", [])}
        for target in self.targets:
            if states.get(target.name) in ("built", "fresh"):
                name = f"{target.output}.safetensors"
                self.makers.setdefault((name, after[name]), set()).add((target.recipe(), self.run))
        for name, data in before.items():
            kept = data == after.get(name) or (".bak" not in name and data in after.values())
            assert kept or self.can_be_made(name, before) or self.has_successor(name, data, after.get(name)), name
        if (lock := self.project / f"{self.manifest}.lock").exists():
            self.locks.append(lock.read_bytes())
        return outcome

    def can_be_made(self, name, files):
        """From checkpoints that exist, or from a model that it follows from, which is then judged in its turn."""
        if ".bak" in name:
            return False
        saves = saves_in(files[name])
        depths = {
            one: min(len(recipe) for recipe, _ in self.makers.get((one, files[one]), [([0], 0)])) for one in files
        }
        upstream = [saves_in(files[other]) for other in files if depths[other] < depths[name]]
        return saves <= {*self.present["a"], *self.present["b"]} or saves in upstream

    def has_successor(self, name, old, new):
        if new is None:
            return False
        before, after = saves_in(old), saves_in(new)
        makers = [self.makers.get((name, data), set()) for data in (old, new)]
        if before <= after and all(any(recipe[-1][0] == "running" for recipe, _ in some) for some in makers):
            return True  # the sum still holds them all
        return any(self.is_later(*recipe[-1], before, after) for recipe, _ in makers[0] & makers[1])

    def is_later(self, kind, variant, before, after):
        keys = RECIPES[kind][variant]
        if kind == "window":
            return max(self.saves[one].step for one in after) > max(self.saves[one].step for one in before)
        if kind == "best":
            old, new = (round(sum(self.saves[one].loss for one in saves), 2) for saves in (before, after))
            return len(after) == len(before) and (new < old if keys["best"]["mode"] == "min" else new > old)
        if kind == "greedy":
            old, new = soup_score(before), soup_score(after)
            return new < old if keys["mode"] == "min" else new > old
        return False

    def apply(self, changes):
        for change in changes:
            print(change)
            getattr(self, change)()


CHANGES = ["rotate"] * 6 + ["rewrite", "thin", "archive", "forget", "edit", "edit", "rename_target", "rename_output"]
CHANGES += ["swap_outputs", "switch_run", "switch_manifest", "restore_lock", "move"]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_model_that_cannot_be_made_again_stays_or_has_a_successor(project, seed):
    history = History(project, seed)
    history.command("build")
    for _ in range(12):
        history.apply(history.random.choices(CHANGES, k=history.random.randrange(1, 4)))
        words = history.random.choice([["build", "-k"]] * 4 + [["build", "-k", "-B"], ["clean"]])
        named = [history.random.choice(history.targets).name] if history.random.random() < 0.25 else []
        history.command(*words, *named)


@pytest.mark.parametrize("seed", SEEDS)
def test_ordinary_life_leaves_no_backup(project, seed):
    history = History(project, seed)
    history.command("build")
    for _ in range(8):
        if history.random.random() < 0.3:  # right after a build, the inputs of all that follows a window exist
            for target in history.targets:
                if target.kind == "window" or target.upstream:
                    target.keys = history.random.choice(RECIPES[target.kind])
        else:
            history.apply(history.random.sample(["rotate", "touch", "move", "forget"], history.random.randrange(1, 4)))
        if history.random.random() < 0.2:
            history.command("clean")
        if history.random.random() < 0.3:
            history.command("build", history.random.choice(history.targets).name)
        assert history.command("build").code == 0
        assert {row["state"] for row in history.command("build").json["targets"]} == {"fresh"}
        assert not [name for name in history.files() if ".bak" in name]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_best_candidate_ever_scored_is_shipped(project, seed):
    """Whatever becomes of the checkpoints, with each candidate scored once and no backup."""
    history, seen = History(project, seed), set()
    choose = history.random.choice
    project.manifest(f"""
        sources: {{run: runs/a}}
        averages: {{lawa: {{from: run, last: 2, sliding: true, keep: false}}}}
        evaluations: {{val: {{from: [run, lawa], run: '{EVALUATE} | tee -a calls'}}}}
        exports: {{ship: {{from: val, best: {{metric: score, mode: min}}, format: safetensors}}}}
    """)
    for _ in range(8):
        if words := choose([[], [], [], ["clean"], ["val"], ["lawa"]]):
            print(words, project.run(*words).err)
        print(project.run().err)
        present = history.present["a"]
        seen |= {frozenset(pair) for pair in (*zip(present), *itertools.pairwise(present))}
        shipped = saves_in((project / "build/ship.safetensors").read_bytes())
        assert soup_score(shipped) == min(map(soup_score, seen))
        assert len((project / "build/val.csv").read_text().splitlines()) - 1 == len(seen)
        assert len((project / "calls").read_text().splitlines()) == len(seen)
        assert len(history.files()) <= 3 and not [name for name in history.files() if ".bak" in name]
        assert set(project.states().values()) == {"fresh"}
        history.apply(history.random.choices(["rotate"] * 4 + ["touch", "move", "forget"], k=choose([1, 2, 3])))
