"""The floor: read the inputs' bytes, and write and flush an output's, on every core, with no other work.

floor.py OUTPUT OUTPUT-BYTES INPUT...
"""

import mmap
import os
import sys
import threading

BLOCK = 1 << 20
output, size, *paths = sys.argv[1:]
files = [os.path.join(folder, name) for path in paths for folder, _, names in os.walk(path) for name in names]
inputs = [os.open(path, os.O_RDONLY) for path in (*files, *filter(os.path.isfile, paths))]
lengths = [os.fstat(descriptor).st_size for descriptor in inputs]
target = os.open(output, os.O_WRONLY | os.O_CREAT)
rounds = -(-max(lengths) // BLOCK)
share = -(-int(size) // rounds // 4096) * 4096 or 4096
turns = iter(range(rounds))
finished = threading.Event()


def work():
    buffer = memoryview(mmap.mmap(-1, max(BLOCK, share), access=mmap.ACCESS_COPY))
    for turn in turns:
        for descriptor, length in zip(inputs, lengths, strict=True):
            if turn * BLOCK < length:
                os.preadv(descriptor, [buffer[:BLOCK]], turn * BLOCK)
        os.pwrite(target, buffer[: max(0, min(share, int(size) - turn * share))], turn * share)


def flush():
    while not finished.wait(0.02):
        os.fsync(target)


workers = [threading.Thread(target=work) for _ in range(min(8, len(os.sched_getaffinity(0))))]
for thread in (*workers, threading.Thread(target=flush)):
    thread.start()
for thread in workers:
    thread.join()
finished.set()
os.fsync(target)
