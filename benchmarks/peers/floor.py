"""The floor: read the inputs' bytes, and write and flush the outputs', on every core, with no other work.

floor.py OUTPUTS BYTES-OF-EACH INPUT...
"""

import mmap
import os
import sys
import threading

BLOCK = 1 << 20
count, size, *paths = sys.argv[1:]
files = [os.path.join(folder, name) for path in paths for folder, _, names in os.walk(path) for name in names]
inputs = [os.open(path, os.O_RDONLY) for path in (*files, *filter(os.path.isfile, paths))]
lengths = [os.fstat(descriptor).st_size for descriptor in inputs]
targets = [os.open(f"out{index}", os.O_WRONLY | os.O_CREAT) for index in range(int(count))]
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
        for target in targets:
            os.pwrite(target, buffer[: max(0, min(share, int(size) - turn * share))], turn * share)


def flush():
    for target in targets:
        os.fsync(target)


def keep_flushing():
    while not finished.wait(0.02):
        flush()


workers = [threading.Thread(target=work) for _ in range(min(8, len(os.sched_getaffinity(0))))]
for thread in (*workers, threading.Thread(target=keep_flushing)):
    thread.start()
for thread in workers:
    thread.join()
finished.set()
flush()
