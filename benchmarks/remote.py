"""Averages checkpoints with Adam state from an S3 server on loopback, with and without a delay to each request.

Prints the bytes that the server sent, the time and the peak memory of the whole process, as a Markdown table.
It also has the timers for the rows of compare.py that use a bucket or a Dask cluster.
"""

import argparse
import filecmp
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from data import Data
from timing import CKPTBUILD, isolated, measure

MANIFEST = "sources: {{run: '{}'}}\naverages:\n  mean: {{from: run, optimizer: drop, output: mean.pt}}\n"
OBJECT = (
    "<Contents><Key>{}</Key><Size>{}</Size><ETag>1</ETag><LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
)


class Handler(BaseHTTPRequestHandler):
    """S3's listing and ranged read, straight from the page cache. A slower server would hide the delay."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        time.sleep(self.server.delay)
        url, run = urlsplit(self.path), self.server.run
        if url.query:
            files = [] if parse_qs(url.query).get("prefix") else sorted(run.iterdir())
            objects = "".join(OBJECT.format(file.name, file.stat().st_size) for file in files)
            body = f"<ListBucketResult>{objects}</ListBucketResult>".encode()
            self.begin(200, len(body), {})
            self.wfile.write(body)
        else:
            path = run / Path(url.path).name
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            extent = f"bytes {first}-{last}/{path.stat().st_size}"
            self.begin(206, last + 1 - first, {"ETag": "1", "Content-Range": extent})
            with open(path, "rb") as file, suppress(ConnectionError):
                self.connection.sendfile(file, first, last + 1 - first)

    def begin(self, status, size, headers):
        self.server.sent.append(size)
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": size}).items():
            self.send_header(name, value)
        self.end_headers()


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, run):
        super().__init__(("127.0.0.1", 0), Handler)
        self.run, self.delay, self.sent = run, 0, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self):
        return {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


def from_s3(delay):
    """Times a command, with the folder's `run` served as s3://run."""

    def timer(command, folder):
        with Server(folder / "run") as server:
            server.delay = delay
            timing = measure(command, folder, server.environment())
            server.shutdown()
        return timing

    return timer


def in_cpu_time(command, folder):
    timing = measure(command, folder)
    return timing._replace(seconds=timing.cpu)


def on_dask(command, folder):
    """The CPU time of a command, and of a new scheduler and its two workers while it runs."""
    import psutil

    dask, file, cluster = [sys.executable, "-m", "dask"], folder / "scheduler.json", []
    options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]

    def start(*arguments, ready):
        process = psutil.Popen([*dask, *arguments, *options], env=isolated(folder), stderr=subprocess.PIPE, text=True)
        cluster.append(process)
        next(line for line in process.stderr if ready in line)
        threading.Thread(target=process.stderr.read, daemon=True).start()

    def spent():
        return sum(sum(process.cpu_times()[:2]) for process in cluster)

    try:
        start("scheduler", "--port", "0", ready="Scheduler at")
        for _ in range(2):
            start("worker", "--no-nanny", "--nthreads", "1", ready="Registered to")
        before = spent()
        timing = measure([*command, "--scheduler", json.loads(file.read_text())["address"]], folder)
        return timing._replace(seconds=timing.cpu + spent() - before)
    finally:
        for process in reversed(cluster):
            process.terminate()
            process.wait()


def build(folder, source, server):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "ckptbuild.yaml").write_text(MANIFEST.format(source))
    os.sync()
    return measure(CKPTBUILD, folder, server.environment())[:2]


def compare(scratch, run, repeats):
    server = Server(run)
    rows = {"local folder": (run, 0), "S3": ("s3://run", 0), "S3, 30 ms added": ("s3://run", 0.03)}
    results = {name: [] for name in rows}
    for _ in range(repeats):  # the rows take turns, so that a slow minute falls on all of them
        for name, (source, server.delay) in rows.items():
            folder, server.sent = scratch / ("local" if source == run else "remote"), []
            results[name].append((*build(folder, source, server), sum(server.sent), len(server.sent)))
            if not filecmp.cmp(folder / "mean.pt", scratch / "local/mean.pt", shallow=False):
                sys.exit(f"{name}: not the bytes of the local build")
    return results


def report(results, weights):
    print("| source | median time | weights read | peak memory | bytes sent / weights | requests |")
    print("| --- " * 6 + "|")
    times = []
    for name, samples in results.items():
        seconds, megabytes, sent, requests = zip(*samples, strict=True)
        times.append(statistics.median(seconds))
        speed = f"{times[-1]:.2f} s | {weights / 1e6 / times[-1]:,.0f} MB/s"
        print(f"| {name} | {speed} | {max(megabytes):.0f} MB | {max(sent) / weights:.3f} | {max(requests)} |")
    print(f"\nWith the delay, it keeps {times[1] / times[2]:.0%} of its speed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="124M", help="as in generate.py (default: %(default)s)")
    parser.add_argument("--count", type=int, default=5, help="checkpoints (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--run", type=Path, help="where to keep the checkpoints; made if it is not there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = Data(options.model, "float32", "adam", options.count).generated(options.run or Path(scratch, "run"))
        files = list(run.iterdir())
        tensors = json.loads(subprocess.check_output([*CKPTBUILD, "inspect", files[0], "--json"]))["tensors"]
        weights = len(files) * sum(tensor["size"] for tensor in tensors if tensor["role"] == "weight")
        stored = sum(file.stat().st_size for file in files)
        print(f"{len(files)} checkpoints: {stored / 1e6:,.0f} MB, of which {weights / 1e6:,.0f} MB are weights\n")
        report(compare(Path(scratch), run, options.repeats), weights)


if __name__ == "__main__":
    main()
