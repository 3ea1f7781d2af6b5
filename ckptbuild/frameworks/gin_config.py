"""Configures a user's code with gin, and keeps track of what gin passes over."""

import importlib.util
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from . import user_code
from .protocol import Failure, line, require


class Skipped(set[str]):
    """As gin's `skip_unknown`, it allows every unknown name, and remembers those that it was asked about."""

    def __contains__(self, name: object) -> bool:
        self.add(str(name))
        return True

    def __bool__(self) -> bool:
        return True


def watch_files() -> None:
    """Count every gin file as an input, wherever gin finds it and whoever asks for it."""
    if not importlib.util.find_spec("gin"):
        return
    import gin

    parse = gin.config.parse_config

    def parse_config(bindings: Any, *args: Any, **keywords: Any) -> Any:
        if hasattr(bindings, "name"):
            user_code.note(bindings.name)
        return parse(bindings, *args, **keywords)

    gin.config.parse_config = parse_config


def parse(options: Mapping[str, Any]) -> Skipped:
    """A training configuration also binds the trainer's functions, which the model's module never registers."""
    skipped = Skipped()
    files, bindings = options["gin"], options["bindings"]
    if not files and not bindings:
        return skipped
    require("gin", "tensorflow")
    import gin

    def exists(path: str, find: Any = gin.resource_reader.system_path_file_exists) -> bool:
        with suppress(TypeError):  # gin trips over any folder that has no __init__.py
            return bool(find(path))
        return False

    gin.config._FILE_READERS[1] = (gin.resource_reader.system_path_reader, exists)
    gin.config._print_unknown_import_message = lambda statement, _: skipped.add(f"import {statement.module}")
    for file in files:
        gin.add_config_file_search_path(os.path.dirname(file))
    try:
        # Finalising would refuse the references to skipped names, even those that the model never uses.
        gin.parse_config_files_and_bindings(files, [], finalize_config=False, skip_unknown=skipped)
        gin.parse_config(bindings)  # these were typed for this model, so an unknown name is a mistake
    except SyntaxError as error:
        if error.filename:
            raise
        raise Failure(f"bindings: gin cannot parse '{line(error.text)}'; correct it, and quote any string") from error
    except (OSError, ValueError) as error:
        raise Failure(f"gin: {line(error)}; correct that line") from error
    return skipped


def report(skipped: Skipped) -> list[str]:
    """The notices, once the model is built."""
    if not len(skipped):
        return []
    import gin

    for name in sorted(skipped):
        if gin.config._REGISTRY.matching_selectors(name):
            raise Failure(
                f"gin: '{name}' was registered only after its binding was skipped; "
                "import its module at the top of the model's, or of the gin file"
            )
    return [f"gin skipped what the model's code does not register: {', '.join(sorted(skipped))}"]
