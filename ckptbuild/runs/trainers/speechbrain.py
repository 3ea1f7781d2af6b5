"""SpeechBrain's Checkpointer: `CKPT+<local time>/`, with a file for each object and the scores in `CKPT.yaml`."""

from collections.abc import Mapping
from typing import Any

from ckptbuild.errors import Unfinished
from ckptbuild.runs.trainers.base import Facts, Opened, Trainer, beside
from ckptbuild.storage.entries import Entry

_META = "CKPT.yaml"


def _mapping(file: Entry | None) -> dict[Any, Any]:
    import yaml

    try:
        # As text, since a recipe's scores may carry the tags of NumPy's types.
        found = yaml.load(file.read(), yaml.BaseLoader) if file else {}
    except (yaml.YAMLError, RecursionError) as error:
        raise Unfinished(file, "not whole YAML", "copy it again, or leave it out") from error
    return found if isinstance(found, dict) else {}


class SpeechBrain(Trainer):
    name, evidence = "SpeechBrain", _META

    def recognise(self, saved: Opened) -> bool:
        return beside(saved.entry, _META) is not None

    def is_save_folder(self, folder: Entry) -> bool:
        return folder.name.startswith("CKPT+")

    def values(self, saved: Opened) -> Mapping[Any, Any]:
        """The Brain's own `step` starts again with each epoch."""
        brain = _mapping(beside(saved.entry, "brain.ckpt"))
        return _mapping(beside(saved.entry, _META)) | {"global_step": brain.get("optimizer_step")}

    def describe(self, saved: Opened) -> Facts:
        facts = super().describe(saved)
        time = facts.metrics.get("unixtime")
        metrics = {name: score for name, score in facts.metrics.items() if name not in ("unixtime", "global_step")}
        counter = None if time is None else round(time * 1e6)
        return facts._replace(counter=counter, metrics=metrics, names_tell_time=time is None)
