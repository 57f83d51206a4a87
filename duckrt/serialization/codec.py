"""Converts dataclasses of plain values and arrays to and from JSON, under the names that a class table gives.

Only the classes in the table can be constructed, so decoding runs no other code. A field that the text lacks
takes its default.
"""

import base64
import json
from enum import StrEnum
from functools import cache
from typing import Any, TypeVar, get_args, get_type_hints

import numpy as np

T = TypeVar("T")

# Stored class name -> (Python class, stored field name -> attribute name)
ClassTable = dict[str, tuple[type, dict[str, str]]]

_ARRAY_KINDS = "biuf"  # booleans and numbers; never objects


def _to_json(value: Any, classes: ClassTable, stored_names: dict[type, str]) -> Any:
    """Every JSON object in the result has one entry, whose key is a type tag or a stored class name."""

    def convert(item: Any) -> Any:
        return _to_json(item, classes, stored_names)

    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return list(map(convert, value))
    if isinstance(value, tuple):
        return {"tuple": convert(list(value))}
    if isinstance(value, dict):
        return {"dict": [convert(list(pair)) for pair in value.items()]}
    if isinstance(value, np.ndarray) and value.dtype.kind in _ARRAY_KINDS:
        return {"array": [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if type(value) not in stored_names:
        raise TypeError(f"{type(value).__name__} is not in the class table")
    stored_name = stored_names[type(value)]
    _, attributes = classes[stored_name]
    return {stored_name: {field: convert(getattr(value, attribute)) for field, attribute in attributes.items()}}


@cache
def _get_enum_members(cls: type) -> dict[str, dict[str, StrEnum]]:
    """For each attribute of `cls`, the StrEnum members that its annotation allows, by value."""
    return {
        attribute: {
            member.value: member
            for option in (hint, *get_args(hint))
            if isinstance(option, type) and issubclass(option, StrEnum)
            for member in option
        }
        for attribute, hint in get_type_hints(cls).items()
    }


def _decode_array(dtype: str, shape: list[int], data: str) -> np.ndarray:
    if np.dtype(dtype).kind not in _ARRAY_KINDS:
        raise ValueError(f"arrays of dtype {dtype} are not supported")
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()


def _from_json(value: Any, classes: ClassTable) -> Any:
    if isinstance(value, list):
        return [_from_json(item, classes) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "tuple":
        return tuple(_from_json(content, classes))
    if tag == "dict":
        return dict(_from_json(content, classes))
    if tag == "array":
        return _decode_array(*content)
    cls, attributes = classes[tag]
    arguments = {}
    for field, item in content.items():
        attribute = attributes[field]
        is_text = isinstance(item, str)
        arguments[attribute] = (
            _get_enum_members(cls)[attribute].get(item, item) if is_text else _from_json(item, classes)
        )
    return cls(**arguments)


def encode(value: object, classes: ClassTable) -> str:
    stored_names = {cls: name for name, (cls, _) in classes.items()}
    return json.dumps(_to_json(value, classes, stored_names), separators=(",", ":"))


def decode(text: str | bytes, root: type[T], classes: ClassTable) -> T:
    """Raises ValueError if `text` does not describe an instance of `root`."""
    try:
        value = _from_json(json.loads(text), classes)
    except (TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error
    if not isinstance(value, root):
        raise ValueError(f"expected {root.__name__}, found {type(value).__name__}")
    return value


def extend_class_table(
    earlier: ClassTable, added_classes: ClassTable, added_fields: dict[str, dict[str, str]]
) -> ClassTable:
    """Return the class table of the next format. `added_fields` maps a stored class name to its new fields."""
    return added_classes | {
        name: (cls, attributes | added_fields.get(name, {})) for name, (cls, attributes) in earlier.items()
    }
