"""Gives each tensor the numbers that `tensors` and `layers` set for it."""

from collections.abc import Mapping, Sequence

from ckptbuild.errors import Error
from ckptbuild.methods import Method
from ckptbuild.options import BadOption
from ckptbuild.tensors import layers, names
from ckptbuild.tensors.checkpoint import Checkpoint, Role
from ckptbuild.tensors.tensor import Tensor
from ckptbuild.tensors.views import View


def methods(method: Method, template: Checkpoint, terms: Mapping[str, Sequence[Tensor]]) -> dict[str, Method]:
    """By matching name, unless the numbers never vary. A pattern for one name of a tied weight holds for all."""
    if not (method.patterns or method.by_layer):
        return {}
    items = {name: template.items[key] for name, key in names.matching_names(template).items()}
    depths = layers.depths(name for name, item in items.items() if item.role is Role.WEIGHT)
    if method.by_layer and not depths:
        fact = "'layers' needs names with the number of a layer, such as 'h.3.mlp.weight', and it has none"
        raise Error(template.label, fact, "set the numbers by name, under 'tensors'")
    ties = {name: tuple(t.base if type(t) is View and t.tied else t for t in own) for name, own in terms.items()}
    spellings: dict[object, list[str]] = {}
    for name, tie in ties.items():
        spellings.setdefault(tie, []).extend(filter(None, (name, items[name].name, items[name].alias)))
    for pattern in method.patterns:
        if not any(names.matches([pattern], *own) for own in spellings.values()):
            fact = f"'tensors' has the pattern '{pattern}', which matches no tensor that is combined"
            raise Error(template.label, fact, "correct it, or remove it")
    result = {name: method.at(spellings[tie], depths.get(name, 0.0)) for name, tie in ties.items()}
    for name, own in result.items():
        try:
            own.check_numbers()
        except BadOption as error:
            raise Error(f"'{error.key}' for '{name}'", error.fact, error.remedy) from None
    return result
