"""Whether an average can do what its `optimizer` key says, and what that state will do to it on a resume."""

import re

from ckptbuild import formats, progress
from ckptbuild.errors import Error, listing
from ckptbuild.formats.description import Format
from ckptbuild.rules.options import AverageOptions
from ckptbuild.tensors.checkpoint import Checkpoint, Role
from ckptbuild.tensors.dtypes import FLOAT32

# As Megatron, DeepSpeed, Apex, Transformer Engine and fairseq call their float32 copies of the weights.
_MASTER = re.compile(r"fp32_|_fp32|(master|main)_?(param|weight|cop)|\.state\.param\.|\.param$")


def asked(options: AverageOptions) -> str:
    """'keep' or 'average', where the manifest says so outright."""
    return options.optimizer if "optimizer" in options.given and options.optimizer != "drop" else ""


def refuse_omitted(newest: Checkpoint, options: AverageOptions) -> None:
    if newest.omits_optimizer and (wanted := asked(options)):
        fact = f"only the weights of its ranks are joined, so 'optimizer: {wanted}' cannot be honoured"
        raise Error(newest.label, fact, "remove 'optimizer', and start a new run from the average")


def check(newest: Checkpoint, options: AverageOptions, output: Format, *, kept: bool) -> None:
    """`kept` says whether the output has a place for all the tensors of the newest."""
    state = [item for item in newest.items.values() if item.role is Role.OPTIMIZER]
    own, wanted = output.name == newest.format, asked(options)
    refusal = f"so 'optimizer: {wanted}' cannot be honoured"
    if wanted and not (kept and (state or (own and not output.weights_only))):
        elsewhere = not own and not formats.named(newest.format).averaged_as
        remedy = "remove 'optimizer'" + ", or give 'output' the format of the inputs" * elsewhere
        raise Error(newest.label, f"its average as {output.name} holds only weights, {refusal}", remedy)
    if wanted == "average" and options.base:
        raise Error(f"with 'base' only weights are combined, {refusal}", "remove 'optimizer'")
    if wanted == "average" and not state:
        raise Error(newest.label, f"it has no optimizer tensors, {refusal}", "remove 'optimizer'")
    masters = [item.name for item in state if item.tensor.dtype == FLOAT32 and _MASTER.search(item.name)]
    if masters and own and options.optimizer == "keep":
        progress.notice(
            f"the optimizer has float32 masters of the newest weights ({listing(masters, 2)}), which overwrite the "
            "average on a full resume; load only the model, or set 'optimizer: average'"
        )
