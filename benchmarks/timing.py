"""Times one whole process."""

import os
import subprocess
import sys
import tempfile
from typing import NamedTuple

from data import HERE

CKPTBUILD = [sys.executable, "-m", "ckptbuild"]


class Timing(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory
    cpu: float  # seconds
    read: float = 0  # bytes that came from the disk

    @property
    def load(self):
        """In percent of a core."""
        return 100 * self.cpu / self.seconds


def isolated(folder, environment=os.environ):
    """The environment of a command that uses neither the network nor a shared cache."""
    kept = {name: environment[name] for name in environment.keys() - {"CKPTBUILD_CACHE", "PYTHONDONTWRITEBYTECODE"}}
    return kept | {
        "DVC_NO_ANALYTICS": "1",
        "DVC_SITE_CACHE_DIR": os.path.join(folder, ".dvc-site"),
        "HF_HUB_OFFLINE": "1",
    }


def measure(command, folder, environment=os.environ):
    metered = [sys.executable, "-S", HERE / "meter.py", *map(str, command)]
    with tempfile.TemporaryFile() as log:
        done = subprocess.run(
            metered, cwd=folder, env=isolated(folder, environment), stdout=subprocess.PIPE, stderr=log
        )
        if done.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read().decode()[-2000:]}")
    return Timing(*map(float, done.stdout.split()))
