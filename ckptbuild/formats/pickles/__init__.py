"""Pickles as data. Nothing in one is imported or called: objects stay as the recipes that would make them."""

from ckptbuild.formats.pickles.dump import dump
from ckptbuild.formats.pickles.load import load
from ckptbuild.formats.pickles.objects import Call, Global, OldText, Persistent

__all__ = ["Call", "Global", "OldText", "Persistent", "dump", "load"]
