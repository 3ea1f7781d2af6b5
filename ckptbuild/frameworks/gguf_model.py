"""Converts a Hugging Face folder with llama.cpp's own converter, quantises it, and has llama.cpp run the result.

The request has `input` (a folder in staging), `label` (its name in messages), `output`, `target` and `options`.
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

__package__ = __name__
__path__ = [os.path.dirname(__file__)]

from . import protocol, user_code
from .protocol import Failure, Fields, line

_CONVERTER = "convert_hf_to_gguf.py"
_CONVERTER_TYPES = ("auto", "f32", "f16", "bf16", "q8_0", "tq1_0", "tq2_0")
_WHERE = "is neither in llama_cpp's build/bin nor on the PATH"


def _program(source: Path, name: str) -> str | None:
    return shutil.which(name, path=source / "build" / "bin") or shutil.which(name)


def _run_converter(source: Path, folder: Path, output: Path, form: str, name: str) -> None:
    """In this process, so that each of its files that it imports becomes an input."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # what it fetched would be an input that nothing records
    user_code.watch_imports()
    user_code.note(script := str(source / _CONVERTER))
    sys.path.insert(0, str(source))
    sys.argv = [script, str(folder), f"--outfile={output}", f"--outtype={form}", f"--model-name={name}"]
    runpy.run_path(script, run_name="__main__")


def _check(source: Path, path: Path) -> list[str]:
    """Returns the notices. llama-bench takes models that generate no text too."""
    if not (bench := _program(source, "llama-bench")):
        return [f"the converted model was not checked: llama-bench {_WHERE}"]
    # By its bare name, since a comma in a path would make a list of models. A trainer may hold the GPU.
    arguments = ["-m", path.name, "-p", "2", "-n", "0", "-r", "1", "-t", "1", "-ngl", "0", "--verbose"]
    done = subprocess.run([bench, *arguments], cwd=path.parent, capture_output=True, text=True, errors="replace")
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        fact = next((line(text) for text in done.stderr.splitlines() if "error" in text), "its log follows")
        remedy = "check that config.json describes the weights, and that its programs are as new as its source"
        raise Failure(f"llama.cpp cannot run the converted model ({fact}); {remedy}")
    return []


def convert(request: Fields) -> Fields:
    options, folder, label = request["options"], Path(request["input"]), request["label"]
    source, form = Path(os.path.abspath(os.path.expanduser(options["llama_cpp"]))), options["quantize"] or "auto"
    if not (source / _CONVERTER).is_file():
        raise Failure(f"llama_cpp: {options['llama_cpp']} has no {_CONVERTER}; give the folder of llama.cpp's source")
    if (folder / "adapter_config.json").exists() or not (folder / "config.json").exists():
        raise Failure(f"{label}: it is no whole Hugging Face model with a config.json; name its model under 'base'")
    quantizer = None
    if form not in _CONVERTER_TYPES and not (quantizer := _program(source, "llama-quantize")):
        raise Failure(f"quantize: {form} needs llama-quantize, which {_WHERE}; install it, or choose q8_0")
    for name in ("torch", "transformers", "sentencepiece"):
        protocol.require(name, "gguf")

    path = folder.with_name("converted.gguf")
    _run_converter(source, folder, path, "auto" if quantizer else form, request["target"])
    shutil.rmtree(folder)  # so that staging never holds three copies
    if quantizer:
        user_code.note(quantizer)
        whole, path = path, folder.with_name("quantised.gguf")
        if subprocess.call([quantizer, whole, path, form]):
            raise Failure(f"llama-quantize cannot make {form} of the model; its log says why")
    notices = _check(source, path)
    path.rename(request["output"])
    return {"notices": notices, "inputs": user_code.inputs(), "details": {"loaded": not notices}}


def _explain(error: BaseException) -> str:
    fact = "its log says why" if isinstance(error, SystemExit) else f"{type(error).__name__}: {line(error)}"
    return f"llama.cpp's converter failed: {fact}"


if __name__ == "__main__":
    protocol.answer(convert, _explain)
