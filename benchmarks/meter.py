"""Runs a command with its output on stderr, and prints the fields of its Timing.

A child's peak memory starts at that of its parent, so this parent imports next to nothing.
"""

import os
import sys
import time

began = time.perf_counter()
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(child, 0)
seconds = time.perf_counter() - began
print(seconds, usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime, usage.ru_inblock * 512)
sys.exit(bool(status))
