"""Averages the last K inputs for each K, scores each average with a command, and keeps the lowest. All in one process.

torch_search.py OUTPUT COMMAND K,K,... INPUT...
"""

import os
import subprocess
import sys

from torch_loop import average

output, command, listed, *paths = sys.argv[1:]
candidate, best = f"candidate-{output}", float("inf")
for count in map(int, listed.split(",")):
    average(paths[-count:], [1] * count, candidate)
    score = float(subprocess.check_output(command, shell=True, env=os.environ | {"checkpoint": candidate}))
    if score < best:
        best = score
        os.replace(candidate, output)
