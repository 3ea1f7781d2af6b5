"""A key of the manifest is one typed, frozen field. The schema, the flags and the reference come from the fields."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args, get_origin

from ckptbuild.errors import UsageError

# The type of a field is read at run time, so it is no lazy `type` alias.
Texts = tuple[str, ...]  # one text, or a list of them
Mode = Literal["min", "max"]

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


class BadOption(UsageError):
    """A key that makes no sense as given. The manifest adds the place."""

    def __init__(self, key: str, fact: str, remedy: str = "") -> None:
        super().__init__(fact, remedy)
        self.key = key


class Option(NamedTuple):
    description: str
    default: Any = None
    required: bool = False
    in_recipe: bool = True  # False if it says where the work is done, and not what it is
    is_input: bool = False  # its values are paths to read, or the names of sources and targets
    names_checkpoints: bool = False  # its values are sources or targets, or paths that stand for sources
    reads: int | None = None  # if it changes which tensors are read: its place in the cache's keys, which is for ever
    script: str = ""  # for a shell command: the name by which it refers to its own path
    convert: Callable[[Any], Any] | None = None
    schema: Mapping[str, Any] = {}  # further JSON Schema keywords, or others than its type gives
    type: Any = None
    attribute: str = ""  # its key, with an underscore where Python needs one

    def explained(self) -> str:
        if self.default in (None, "", ()) or self.default == {}:
            return self.description
        shown = self.default if isinstance(self.default, str) else json.dumps(self.default)
        return f"{self.description} Default: {shown}."

    def json_schema(self) -> dict[str, Any]:
        own = _schema_of(self.type) | dict(self.schema)
        if self.type == Texts:  # what holds for a single text holds for each in a list
            own["items"] |= {key: own[key] for key in ("minLength", "format") if key in own}
        return {"description": self.explained(), **{key: value for key, value in own.items() if key != "description"}}


def option(description: str, default: Any = None, **properties: Any) -> Any:
    """A field of an `Options` class. The keywords are those of `Option`, and any others go into the schema."""
    own = {key: properties.pop(key) for key in list(properties) if key in Option._fields and key != "type"}
    return Option(description, default, schema=properties, **own)


class Options:
    """Some of a target's keys, typed. `given` has them all, as the manifest wrote them, for other views."""

    fields: ClassVar[dict[str, Option]] = {}
    given: Mapping[str, Any]

    def __init_subclass__(cls) -> None:
        cls.fields = {key: field for base in cls.__bases__ for key, field in getattr(base, "fields", {}).items()}
        for name, kind in cls.__annotations__.items():
            if isinstance(field := vars(cls).get(name), Option):
                others = [one for one in get_args(kind) if one is not type(None)]
                kind = others[0] if type(None) in get_args(kind) and len(others) == 1 else kind
                convert = field.convert or (_texts if kind == Texts else kind if _is_options(kind) else None)
                cls.fields[name.removesuffix("_")] = field._replace(type=kind, attribute=name, convert=convert)
                setattr(cls, name, field.default)

    def __init__(self, given: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        own, fields = vars(self), self.fields
        given = own["given"] = {**(given or {}), **more} if more or not given else given
        for key, value in given.items():
            if value is not None and (field := fields.get(key)):
                own[field.attribute] = field.convert(value) if field.convert else value

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("options are frozen")

    def view[T: Options](self, kind: type[T]) -> T:
        return kind(self.given)

    def replaced(self, **changes: Any) -> Self:
        return type(self)(self.given, **changes)

    def check(self) -> None:
        """Raise `BadOption` for keys that do not go together."""

    @classmethod
    def json_schema(cls) -> dict[str, Any]:
        required = [key for key, field in cls.fields.items() if field.required]
        properties = {key: field.json_schema() for key, field in cls.fields.items()}
        return {
            "type": "object",
            "properties": properties,
            **({"required": required} if required else {}),
            "additionalProperties": False,
        }


class Choice(NamedTuple):
    """A key, such as `method`, each of whose values brings keys of its own."""

    key: str
    kinds: Mapping[str, Sequence[type[Options]]]

    def fields(self, values: Iterable[str] = ()) -> dict[str, Option]:
        """Where several declare a key, the first speaks for all."""
        pairs = [pair for value in values or self.kinds for kind in self.kinds[value] for pair in kind.fields.items()]
        return {key: dict(reversed(pairs))[key] for key, _ in pairs}

    def owners(self, key: str) -> list[str]:
        return [value for value, kinds in self.kinds.items() if any(key in kind.fields for kind in kinds)]

    def check(self, value: str, given: Mapping[str, Any], common: Mapping[str, Option]) -> None:
        own = self.kinds[value]
        for key in given:
            if key not in common and not any(key in kind.fields for kind in own) and (owners := self.owners(key)):
                raise BadOption(key, f"'{key}' is for {self.key} {' or '.join(owners)}, not {value}")
        for kind in own:
            for key, field in kind.fields.items():
                if key not in given:
                    if field.required:
                        raise BadOption("", f"{self.key} {value} needs '{key}'")
                elif get_origin(field.type) is Literal and given[key] not in (None, *get_args(field.type)):
                    those = ", ".join(get_args(field.type))  # the schema allows the values of every choice
                    raise BadOption(key, f"'{key}' cannot be '{given[key]}' for {value}", f"choose from {those}")


def size_in_bytes(size: int | str) -> int:
    """From a number, or text such as 500MB or 4 MiB."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?(?:E\+?\d\d?)?) ?(?:([KMGT])(I?))?B?", str(size).upper())
    if not found:
        raise ValueError(f"'{size}' is not a size such as 500MB")
    return max(1, round(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " ")))


def _texts(given: str | Iterable[str]) -> Texts:
    return (given,) if isinstance(given, str) else tuple(given)


def _is_options(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Options)


def _schema_of(kind: Any) -> dict[str, Any]:
    origin, inner = get_origin(kind), get_args(kind)
    if kind == Texts:
        return {"type": ["string", "array"], "items": {"type": "string"}}
    if origin is Literal:
        return {"enum": list(inner)}
    if origin is Sequence:
        return {"type": "array", "minItems": 1, "items": _schema_of(inner[0])}
    if origin is Mapping:
        return {"type": "object", "additionalProperties": _schema_of(inner[1])}
    if _is_options(kind):
        return kind.json_schema()  # type: ignore[no-any-return]
    return {"type": _JSON_TYPES[kind]} if kind in _JSON_TYPES else {}
