"""A module for each command. Its `run` takes the parsed arguments and returns a `Reply`."""

import argparse

from ckptbuild.engine.target import Settings
from ckptbuild.manifest import load


def manifest_of(args: argparse.Namespace) -> load.Manifest:
    return load.load(args.file, dict(args.set))


def settings_of(args: argparse.Namespace) -> Settings:
    return Settings(**{name: getattr(args, name) for name in Settings._fields if name in args})
