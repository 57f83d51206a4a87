import json
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import pytest

from duckrt.serialization.codec import decode, encode


class Color(StrEnum):
    RED = "red"


@dataclass(frozen=True)
class Leaf:
    value: float | str | None
    color: Color = Color.RED


@dataclass
class Root:
    leaves: dict[tuple[int, str], list[Leaf]]
    matrix: np.ndarray
    added: list[int] = field(default_factory=lambda: [7])


CLASSES = {
    "StoredLeaf": (Leaf, {"v": "value", "color": "color"}),
    "Root": (Root, {"leaves": "leaves", "matrix": "matrix", "added": "added"}),
}


def test_round_trip_preserves_types():
    leaves = {(1, "a"): [Leaf(1.0), Leaf("red"), Leaf(None), Leaf(np.float64("inf"))]}
    matrix = np.asfortranarray(np.arange(6, dtype=np.float32).reshape(2, 3))
    root = decode(encode(Root(leaves, matrix), CLASSES), Root, CLASSES)
    assert root.leaves == leaves
    assert root.leaves[1, "a"][1].color is Color.RED
    assert type(root.leaves[1, "a"][1].value) is str
    assert root.matrix.dtype == np.float32
    assert (root.matrix == matrix).all()


def test_encode_writes_stored_names():
    assert json.loads(encode(Leaf(2.0), CLASSES)) == {"StoredLeaf": {"v": 2.0, "color": "red"}}


def test_decode_defaults_a_missing_field():
    document = json.loads(encode(Root({}, np.zeros(1), [1]), CLASSES))
    del document["Root"]["added"]
    assert decode(json.dumps(document), Root, CLASSES).added == [7]


@pytest.mark.parametrize(
    "text", ['{"Path": {}}', '{"StoredLeaf": {"v": 1}}', '{"Root": {"unknown": 1}}', '{"array": ["O", [1], ""]}', "{"]
)
def test_decode_rejects_text_that_is_not_the_root_class(text):
    with pytest.raises(ValueError):
        decode(text, Root, CLASSES)
