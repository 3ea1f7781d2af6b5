"""A checkpoint inside another: a member of an archive, or a trainer's file beside a model."""

from dataclasses import replace
from typing import NamedTuple

from ckptbuild import formats
from ckptbuild.options import Options
from ckptbuild.tensors import names
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.layout import Layout, moved


class Inner(NamedTuple):
    place: str  # its path in the whole
    checkpoint: Checkpoint
    group: str = ""  # what `key` calls its weights. Without one they are averaged, and never exported unasked.
    is_optimizer: bool = False  # whether all of it is, whatever it looks like

    def items(self) -> dict[str, Item]:
        """As the whole has them."""
        items = {}
        for key, item in self.checkpoint.items.items():
            role = Role.OPTIMIZER if self.is_optimizer and item.role is Role.WEIGHT else item.role
            if role is Role.WEIGHT and self.group and not item.loose:
                item = item._replace(group=".".join(filter(None, (self.group, item.group))))
            else:
                name = f"{self.place}:{names.full_name(item)}"
                item = item._replace(role=role, name=name, alias=item.name, group="", loose=role is Role.WEIGHT)
            items[self.key(key)] = item
        return items

    def key(self, own: str) -> str:
        return f"/{self.place}/{own}"

    def taken_from(self, whole: Checkpoint) -> Checkpoint:
        """With the tensors that the whole has for it now."""
        items = {
            key: item._replace(tensor=whole.items[self.key(key)].tensor)
            for key, item in self.checkpoint.items.items()
            if self.key(key) in whole.items
        }
        return replace(self.checkpoint, items=items, has_optimizer=whole.has_optimizer)

    def layout(self, own: Checkpoint, options: Options) -> Layout:
        return moved(formats.layout(own.format, own, options), self.place)
