"""The keys of sources and targets. Those of methods and formats are declared beside them."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from ckptbuild import formats, methods
from ckptbuild.formats.description import Weights
from ckptbuild.options import Choice, Option, Options, Texts, option
from ckptbuild.runs.select import Selection


class SourceOptions(Options):
    """A path or a list of paths, or a mapping with 'path' and further keys."""

    path: Texts = option(
        "A file, a folder, a glob, a TensorFlow prefix or a URL, or a list of them.",
        required=True,
        minLength=1,
        minItems=1,
    )
    key: Texts = Weights.fields["key"]  # type: ignore[assignment]
    step: str = option(
        "Where a checkpoint's step is: a regex with one group for its path, or the dotted path of a stored value.",
        "",
    )
    metrics: Texts = option(
        "Where the scores are: CSV or JSON Lines files, TensorBoard folders, globs, or targets that write them.", ()
    )


class TargetOptions(Options):
    output: str = option(
        "The one file or folder to write. Default: build/<name>, plus the format's suffix.", "", minLength=1
    )
    needs: Texts = option("Further inputs: names of sources or targets, paths, or globs.", (), is_input=True)
    files: Mapping[str, str] | Texts = option(
        "Files or other targets' outputs to add to a folder output: a list, or a mapping from their names in it.",
        (),
        is_input=True,
        type=["string", "array", "object"],
        items={"type": "string", "minLength": 1},
        additionalProperties={"type": "string", "minLength": 1},
    )
    publish: str = option(
        "A URL in a bucket to copy the output to. One that ends in / takes a file under the file's own name.",
        "",
        in_recipe=False,
        minLength=1,
    )
    matrix: Mapping[str, Sequence[Any]] = option(
        "Lists of values. The target is built once for each combination, as name@value. "
        "{glob: PATTERN} stands for what its wildcards match.",
        {},
        minProperties=1,
        additionalProperties={
            "type": ["array", "object"],
            "minItems": 1,
            "items": {
                "type": ["string", "number", "boolean", "array"],
                "items": {"type": ["string", "number", "boolean"]},
            },
            "properties": {"glob": {"type": "string"}},
            "required": ["glob"],
            "additionalProperties": False,
        },
    )


class ChoosingOptions(TargetOptions, Selection):
    from_: Texts = option(
        "A source or another target by name, a path with a / in it, or a list of them.",
        (),
        required=True,
        names_checkpoints=True,
        minItems=1,
    )
    base: str = option(
        "The model that the inputs were tuned from, which gives the output its structure and side files: a source, a "
        "target, a path with a / in it, or auto for the one that an adapter names.",
        "",
        names_checkpoints=True,
        reads=12,
        minLength=1,
    )
    unrelated: Literal["error", "allow"] = option(
        "What to do with inputs that share no initial weights, or an adapter of another base model.", "error"
    )


class Sliding(Options):
    every: int | None = option("Only the first checkpoint at or after each multiple of this many steps.", minimum=1)


class StreamingOptions(ChoosingOptions):
    sliding: Sliding | None = option(
        "True gives a target name@STEP for each checkpoint that ends a full selection. ${step} is set in 'output'.",
        convert=lambda given: None if given is False else Sliding({} if given is True else given),
        type=["boolean", "object"],
    )
    keep: bool = option(
        "False keeps the output only while another target needs it, or while it wins an evaluation.", True
    )
    nonfinite: Literal["error", "allow"] = option(
        "What a NaN in a weight does, or an infinity that the inputs do not all share.", "error"
    )


class AverageOptions(StreamingOptions, Weights):
    """Checkpoints combined into one, which has the format and the structure of the newest."""

    method: str = option("How the inputs are combined.", methods.DEFAULT)
    optimizer: Literal["keep", "drop", "average"] = option(
        "Keep the newest's optimizer state, drop it, or average all of it but its integers and scalars.",
        "keep",
        reads=1,
    )
    copy: Texts = option(
        "Regexes for weights to take from the newest input, such as BatchNorm statistics.", (), reads=0, format="regex"
    )
    device: str = option(
        "Where to compute: cpu, cuda, cuda:N or auto. The bytes are the same, so a change rebuilds nothing.",
        "cpu",
        in_recipe=False,
        pattern="^(cpu|auto|cuda(:[0-9]+)?)$",
    )

    def chosen_method(self) -> methods.Method:
        return self.view(methods.METHODS[self.method])


class ExportOptions(StreamingOptions):
    """Weights alone, for a consumer that has no trainer."""

    format: str = option("What to write. Default: the format that the output's suffix names.", "", reads=5)


class EvaluationOptions(ChoosingOptions):
    """A command that scores each target in 'from', and the selected checkpoints of each source. The output is a CSV."""

    run: str = option(
        "A shell command that is given ${checkpoint}, and prints a number or a JSON object of numbers last.",
        required=True,
        script="checkpoint",
        minLength=1,
    )


class CommandOptions(TargetOptions):
    """A shell command that writes an output."""

    run: str = option(
        "A shell command. ${output} is the path to write, and ${NAME} is another target's output.",
        required=True,
        script="output",
        minLength=1,
    )
    cache: bool = option("False keeps it out of the shared cache, for a command with effects, such as an upload.", True)


class Kind(NamedTuple):
    """A section of the manifest."""

    section: str
    options: type[Options]
    choice: Choice | None
    fields: dict[str, Option]  # its own, and those of every choice


@cache
def kinds() -> dict[str, Kind]:
    every: dict[str, tuple[type[Options], Choice | None]] = {
        "source": (SourceOptions, None),
        "average": (AverageOptions, Choice("method", {name: [kind] for name, kind in methods.METHODS.items()})),
        "export": (ExportOptions, Choice("format", {one.name: one.export for one in formats.FORMATS if one.export})),
        "evaluation": (EvaluationOptions, None),
        "command": (CommandOptions, None),
    }
    return {
        name: Kind(f"{name}s", options, choice, options.fields | (choice.fields() if choice else {}) | options.fields)
        for name, (options, choice) in every.items()
    }
