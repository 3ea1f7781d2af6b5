"""`python -m ckptbuild`."""

from ckptbuild.cli import run

run()
