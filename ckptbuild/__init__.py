"""Make for model checkpoints. These names are the public Python interface."""

from typing import TYPE_CHECKING, Any

from ckptbuild.errors import Error, UsageError
from ckptbuild.version import __version__

if TYPE_CHECKING:
    from ckptbuild.api.builds import BuildFailed, average, build, export, pull, status
    from ckptbuild.api.checkpoints import CheckpointFile, TensorInfo, open_checkpoint
    from ckptbuild.engine.outcome import Outcome

__all__ = [
    "BuildFailed",
    "CheckpointFile",
    "Error",
    "Outcome",
    "TensorInfo",
    "UsageError",
    "__version__",
    "average",
    "build",
    "export",
    "open_checkpoint",
    "pull",
    "status",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Loaded on first use, so that the command line starts without them."""
        import importlib

        if name not in __all__:
            raise AttributeError(f"module 'ckptbuild' has no attribute '{name}'")
        builds = importlib.import_module("ckptbuild.api.builds")
        return getattr(builds if hasattr(builds, name) else importlib.import_module("ckptbuild.api.checkpoints"), name)
