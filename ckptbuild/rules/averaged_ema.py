"""An average takes from its newest input whatever it does not combine, and that may be the trainer's EMA."""

from ckptbuild.engine.target import Context
from ckptbuild.errors import Error
from ckptbuild.formats import ema
from ckptbuild.rules.options import AverageOptions
from ckptbuild.rules.streaming import Streaming
from ckptbuild.runs.member import Member
from ckptbuild.runs.source import Source
from ckptbuild.tensors import names
from ckptbuild.tensors.checkpoint import Role


def check_averaged(context: Context, member: Member, keys: list[str], *, in_optimizer: bool) -> None:
    """Refuse to pass off one checkpoint's EMA as that of the average that `member` is.

    `in_optimizer` is for copies that only the framework can tell from the optimizer's other slots.
    """
    checkpoint = member.save.open()
    if in_optimizer:
        copies = [key for key, item in checkpoint.items.items() if item.role is Role.OPTIMIZER]
    else:
        copies = list(ema.take(checkpoint, keys).copies.values())
    slots = any(checkpoint.items[key].role is Role.OPTIMIZER for key in copies)
    queue = [member.origin]
    for name in queue:
        if not isinstance(rule := context.workspace.targets[name], Streaming):
            continue
        inputs = [rule.names[one] for one in rule.options.from_]
        queue += (target for targets in inputs if isinstance(targets, list) for target in targets)
        if not isinstance(options := rule.options, AverageOptions):
            continue
        fact = f"the EMA copy in '{name}' is only that of its newest input"
        if slots and options.optimizer != "average":
            raise Error(f"{fact}, as the optimizer holds it", f"give '{name}' 'optimizer: average'")
        for own in [options.key] if options.key else [one.key for one in inputs if isinstance(one, Source)]:
            if own and not set(copies) <= {key for one in own for key in names.under(checkpoint, one)}:
                raise Error(f"{fact}, as 'key' leaves it out", f"remove 'key' from '{name}' and its source")
