"""Writes `project/` with whichever ckptbuild is on PYTHONPATH. Each checkpoint's weights equal its step."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

MANIFEST = """\
vars: {title: the model's card}
sources:
  run: ${env.RUN}
  plain: run
averages:
  mean: {from: run, last: 2}
  best: {from: run, best: {metric: loss, mode: min}}
  swa: {from: run, running: true}
  ema: {from: plain, running: true, method: ema, decay: 0.5}
  soup: {from: plain, method: greedy, mode: min, evaluate: 'bash score.sh ${checkpoint}', needs: score.sh}
exports:
  small: {from: best, format: npz, dtype: float16}
  web: {from: mean, format: tfjs}
commands:
  card: {run: 'bash card.sh ${title} ${mean} > ${output}', needs: card.sh}
  bundle: {run: 'mkdir ${output}; cp ${small} card.sh ${output}; chmod +x ${output}/card.sh', needs: card.sh}
"""
# The distance of the last weight from 3.5.
SCORE = """tail -c 4 "$1" | od -An -f | awk '{print ($1 > 3.5 ? $1 - 3.5 : 3.5 - $1)}'\n"""

root = Path(__file__).parent / "project"
(root / "run").mkdir(parents=True)
for name, text in {"ckptbuild.yaml": MANIFEST, "score.sh": SCORE, "card.sh": 'echo "$1"; wc -c < "$2"\n'}.items():
    (root / name).write_text(text)
for steps, deleted in (({1: 0.1, 2: 0.5}, []), ({3: 0.4, 4: 0.3}, ["step-1-loss0.1"])):
    for step, loss in steps.items():
        save_file({"w": np.full((2, 3), step, "float32")}, root / f"run/step-{step}-loss{loss}.safetensors")
    for name in deleted:
        (root / f"run/{name}.safetensors").unlink()
    command = [sys.executable, "-P", "-m", "ckptbuild", "--cache", "cache"]
    subprocess.run(command, cwd=root, env=os.environ | {"RUN": "run"}, check=True)
(root / "build").rename(root / "out")
(root / "state").mkdir()
(root / ".ckptbuild/ledger").rename(root / "state/ledger")  # the rest holds only for this folder's inodes
shutil.rmtree(root / ".ckptbuild")
