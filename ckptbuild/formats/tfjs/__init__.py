"""TF.js weights: a JSON manifest, `[{"paths": [...], "weights": [{"name", "shape", "dtype", "quantization"?}]}]`.

Each group's tensors are joined with no padding, and the bytes cut into the files of `paths`. A model's `model.json`
holds the same list under `weightsManifest`.
"""

import re
from typing import TYPE_CHECKING

from ckptbuild.formats.description import HEAD
from ckptbuild.options import Options
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint
    from ckptbuild.tensors.layout import Layout

MANIFEST = "weights_manifest.json"

# A model's manifest comes after its topology, so a model is known by the keys that come first.
_START = re.compile(
    rb'\s*\[\s*\{\s*"(paths|weights)"\s*:\s*\[\s*[{"\]]'
    rb'|\s*\{.*"(modelTopology"|weightsManifest"|format"\s*:\s*"(graph|layers)-model")',
    re.DOTALL,
)


def _manifest_in(folder: Entry) -> Entry | None:
    """A folder with several manifests is no checkpoint itself: it holds several."""
    names = folder.names()
    if "model.json" in names and _START.match((model := folder / "model.json").head(HEAD)):
        return model
    manifests = [name for name in names if name.endswith(MANIFEST)]
    return folder / manifests[0] if len(manifests) == 1 else None


def recognise(entry: Entry, head: bytes) -> bool:
    return bool(_START.match(head) or _manifest_in(entry))


def read(entry: Entry) -> Checkpoint:
    from ckptbuild.formats.tfjs import reader

    return reader.read(entry.label, _manifest_in(entry) or entry)


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    from ckptbuild.formats.tfjs import writer

    return writer.layout(checkpoint, options, MANIFEST)
