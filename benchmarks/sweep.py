"""Builds 12 averages over 20 checkpoints, in one pass and one by one, from a folder and from S3 with 30 ms added."""

import argparse
import filecmp
import os
import sys
import tempfile
from pathlib import Path

from data import Data
from remote import Server
from timing import CKPTBUILD, measure

MANIFEST = """
averages:
  last: {{from: '{0}', last: '${{k}}', matrix: {{k: [3, 5, 8, 10, 15, 20]}}}}
  ema: {{from: '{0}', method: ema, decay: '${{d}}', matrix: {{d: [0.5, 0.6, 0.7, 0.8, 0.9, 0.95]}}}}
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="124M", help="as in generate.py (default: %(default)s)")
    parser.add_argument("--run", type=Path, help="where to keep the checkpoints; made if it is not there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = Data(options.model, "bfloat16", "safetensors", 20).generated(options.run or Path(scratch, "run"))
        stored, server, first = sum(file.stat().st_size for file in run.iterdir()), Server(run), None
        server.delay = 0.03
        print("| source | built | time | peak memory | bytes sent / inputs |\n" + "| --- " * 5 + "|")
        for source in (run, "s3://run"):
            for way, flags in (("in one pass", []), ("one by one", ["-j", "1"])):
                folder, server.sent = Path(tempfile.mkdtemp(dir=scratch)), []
                (folder / "ckptbuild.yaml").write_text(MANIFEST.format(source))
                os.sync()
                timing = measure([*CKPTBUILD, *flags], folder, server.environment())
                first = first or folder / "build"
                for output in (folder / "build").iterdir():
                    if not filecmp.cmp(output, first / output.name, shallow=False):
                        sys.exit(f"{output.name}: not the bytes of the first build")
                    if output.parent != first:
                        output.unlink()
                name, sent = ("folder", "") if source == run else ("S3", f"{sum(server.sent) / stored:.2f}")
                print(f"| {name} | {way} | {timing.seconds:.2f} s | {timing.megabytes:.0f} MB | {sent} |", flush=True)


if __name__ == "__main__":
    main()
