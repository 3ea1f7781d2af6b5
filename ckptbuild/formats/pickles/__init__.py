"""Pickles as data. Nothing in one is imported or called: objects stay as the recipes that would make them."""

from ckptbuild.formats.pickles.dump import Pickler, dump, opcodes
from ckptbuild.formats.pickles.load import load
from ckptbuild.formats.pickles.objects import Call, Global, OldText, Persistent

__all__ = ["Call", "Global", "OldText", "Persistent", "Pickler", "dump", "load", "opcodes"]
