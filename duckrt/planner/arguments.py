"""The functions' named arguments: their types, their validation, and their defaults from SET VARIABLE."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from duckrt.common.errors import DuckrtError, format_suggestion
from duckrt.common.model_options import MAX_CELLS, MIN_CELLS, RTJ_ARGUMENTS
from duckrt.common.timestamps import Interval, parse_interval
from duckrt.model.config import PRECISIONS
from duckrt.schema.options import SchemaOptions
from duckrt.tasks.query import TaskType

MAX_BIGINT = 2**63 - 1


class ArgumentType(Enum):
    TEXT = auto()
    TEXT_LIST = auto()
    INTEGER = auto()
    FRACTION = auto()
    BOOLEAN = auto()
    INTERVAL = auto()
    ANCHOR = auto()  # a timestamp, a list of timestamps, or a column name
    STRUCT = auto()


@dataclass(frozen=True)
class ArgumentSpec:
    type: ArgumentType
    minimum: int = 1  # inclusive, for INTEGER
    maximum: int = MAX_BIGINT
    choices: tuple[str, ...] = ()  # for TEXT that `get_choice` reads


# The order within each group is the order of the macros' positional parameters, and so is public.
_QUERY_SPECS = {
    "anchor": ArgumentSpec(ArgumentType.ANCHOR),
    "horizon": ArgumentSpec(ArgumentType.INTERVAL),
    "rows": ArgumentSpec(ArgumentType.TEXT),
    "active": ArgumentSpec(ArgumentType.INTERVAL),
    "kind": ArgumentSpec(ArgumentType.TEXT, choices=tuple(TaskType)),
    "among": ArgumentSpec(ArgumentType.TEXT),
    "via": ArgumentSpec(ArgumentType.TEXT_LIST),
    "steps": ArgumentSpec(ArgumentType.INTEGER, maximum=104),
    "known_at": ArgumentSpec(ArgumentType.TEXT),
    "new_rows": ArgumentSpec(ArgumentType.TEXT),
    "assume": ArgumentSpec(ArgumentType.STRUCT),
    "known_ahead": ArgumentSpec(ArgumentType.TEXT_LIST),
}
_SCHEMA_SPECS = {
    "keys": ArgumentSpec(ArgumentType.TEXT_LIST),
    "links": ArgumentSpec(ArgumentType.TEXT_LIST),
    "times": ArgumentSpec(ArgumentType.TEXT_LIST),
    "versions": ArgumentSpec(ArgumentType.TEXT_LIST),
    "infer": ArgumentSpec(ArgumentType.BOOLEAN),
    "tables": ArgumentSpec(ArgumentType.TEXT_LIST),
    "exclude": ArgumentSpec(ArgumentType.TEXT_LIST),
    "include": ArgumentSpec(ArgumentType.TEXT_LIST),
    "available_at": ArgumentSpec(ArgumentType.TEXT_LIST),
}
_MODEL_SPECS = {
    "model": ArgumentSpec(ArgumentType.TEXT),
    "head": ArgumentSpec(ArgumentType.TEXT, choices=("auto", "none")),
    "cells": ArgumentSpec(ArgumentType.INTEGER, minimum=MIN_CELLS, maximum=MAX_CELLS),
    "seed": ArgumentSpec(ArgumentType.INTEGER, minimum=-MAX_BIGINT),
    "device": ArgumentSpec(ArgumentType.TEXT),
    "precision": ArgumentSpec(ArgumentType.TEXT, choices=PRECISIONS),
    "level": ArgumentSpec(ArgumentType.FRACTION),
}
_RTJ_SPECS = {
    "local_cells": ArgumentSpec(ArgumentType.INTEGER, minimum=MIN_CELLS, maximum=MAX_CELLS),
    "width": ArgumentSpec(ArgumentType.INTEGER, maximum=1024),
    "recency": ArgumentSpec(ArgumentType.BOOLEAN),
    "samples": ArgumentSpec(ArgumentType.INTEGER, maximum=64),
}
_FUNCTION_SPECS = {
    "k": ArgumentSpec(ArgumentType.INTEGER, maximum=100_000),
    "fitted": ArgumentSpec(ArgumentType.TEXT),
    "predictions": ArgumentSpec(ArgumentType.TEXT),
    "finetune": ArgumentSpec(ArgumentType.INTERVAL),
    "folds": ArgumentSpec(ArgumentType.INTEGER, maximum=1000),
    "top": ArgumentSpec(ArgumentType.INTEGER, maximum=10_000),
}

ARGUMENT_SPECS = _QUERY_SPECS | _SCHEMA_SPECS | _MODEL_SPECS | _RTJ_SPECS | _FUNCTION_SPECS
QUERY_ARGUMENTS = tuple(_QUERY_SPECS)
# Added since the first release. They are each macro's last parameters, so that the others keep their positions.
APPENDED_ARGUMENTS = ("available_at", "known_ahead")
SCHEMA_ARGUMENTS = tuple(_SCHEMA_SPECS)
MODEL_ARGUMENTS = (*_MODEL_SPECS, *RTJ_ARGUMENTS)


@dataclass
class Arguments:
    """The argument values of one call. Each getter returns None if the argument has no value and no default."""

    explicit: dict[str, Any]  # passed in the call
    defaults: dict[str, Any]  # from the variables rt_<name>

    def is_explicit(self, name: str) -> bool:
        return self.explicit.get(name) is not None

    def get_value(self, name: str) -> Any:
        return self.explicit[name] if self.is_explicit(name) else self.defaults.get(name)

    def reject(self, names: Iterable[str], reason: str) -> None:
        """Raise an error if any of `names` is explicit, as it would have no effect, and discard their defaults."""
        for name in names:
            if self.is_explicit(name):
                raise DuckrtError(f"`{name}` has no effect {reason}. Remove it.")
            self.defaults.pop(name, None)

    def build_invalid_value_error(self, name: str, expected: str) -> DuckrtError:
        assignment = f"{name} :=" if self.is_explicit(name) else f"The variable rt_{name} ="
        return DuckrtError(f"{assignment} {self.get_value(name)!r} is not valid. It must be {expected}.")

    def get_text(self, name: str) -> str | None:
        value = self.get_value(name)
        if value is not None and not (isinstance(value, str) and value.strip()):
            raise self.build_invalid_value_error(name, "text, in single quotes")
        return value

    def get_text_list(self, name: str) -> tuple[str, ...] | None:
        """A single string counts as a list of one."""
        value = self.get_value(name)
        if value is None:
            return None
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise self.build_invalid_value_error(name, "a list of text, like ['a', 'b']")
        return tuple(items)

    def get_choice(self, name: str) -> str | None:
        """Return the value in lower case."""
        value = self.get_text(name)
        if value is None:
            return None
        choices = ARGUMENT_SPECS[name].choices
        if value.lower() not in choices:
            raise DuckrtError(f"There is no {name} '{value}'. {format_suggestion(value, choices)}")
        return value.lower()

    def get_integer(self, name: str) -> int | None:
        value = self.get_value(name)
        spec = ARGUMENT_SPECS[name]
        if value is not None and (type(value) is not int or not spec.minimum <= value <= spec.maximum):
            raise self.build_invalid_value_error(name, f"a whole number from {spec.minimum:,} to {spec.maximum:,}")
        return value

    def get_fraction(self, name: str) -> float | None:
        value = self.get_value(name)
        if value is not None and (type(value) is not float or not 0 < value < 1):
            raise self.build_invalid_value_error(name, "a number between 0 and 1, like 0.8")
        return value

    def get_boolean(self, name: str) -> bool | None:
        value = self.get_value(name)
        if value is not None and not isinstance(value, bool):
            raise self.build_invalid_value_error(name, "true or false")
        return value

    def get_interval(self, name: str) -> Interval | None:
        value = self.get_value(name)
        return None if value is None else parse_interval(value, name)


def parse_schema_options(arguments: Arguments) -> SchemaOptions:
    return SchemaOptions(
        keys=arguments.get_text_list("keys") or (),
        links=arguments.get_text_list("links") or (),
        times=arguments.get_text_list("times") or (),
        versions=arguments.get_text_list("versions") or (),
        tables=arguments.get_text_list("tables"),
        exclude=arguments.get_text_list("exclude") or (),
        include=arguments.get_text_list("include") or (),
        available_at=arguments.get_text_list("available_at") or (),
        infer=arguments.get_boolean("infer") is not False,
        defaults=frozenset(name for name in SCHEMA_ARGUMENTS if not arguments.is_explicit(name)),
    )
