"""Describes a run of random checkpoints, and has generate.py write it."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
SUFFIXES = {"safetensors": ".safetensors", "pt": ".pt", "adam": ".pt", "channels_last": ".pt"}
SUFFIXES |= {"sb3": ".zip", "nemo": ".nemo"}


class Data(NamedTuple):
    model: str
    dtype: str
    format: str
    count: int

    def __str__(self):
        return f"{self.count} x {self.model} {self.dtype} {self.format}"

    @property
    def suffix(self):
        return SUFFIXES.get(self.format, "")

    @property
    def paths(self):
        return [f"run/step-{step:04}{self.suffix}" for step in range(1, self.count + 1)]

    @property
    def small(self):
        """The same with a tiny model, under the same paths."""
        return self._replace(model="tiny_convnet" if "convnet" in self.model else "tiny")

    def generated(self, run):
        """The folder of the run, which is made if it is not there."""
        if not (run := Path(run).resolve()).exists():
            partial = run.with_name(f"{run.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            command = [sys.executable, HERE / "generate.py", partial, *map(str, self)]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{partial} was not generated:\n{done.stderr[-2000:]}")
            partial.rename(run)
        return run
