import json
from dataclasses import fields

import pytest

from duckrt.serialization import format_v1, format_v2, format_v3
from tests.serialization.stored_models import FIXTURES


@pytest.mark.parametrize(("version", "module"), [(1, format_v1), (2, format_v2), (3, format_v3)])
def test_stored_names_equal_the_recorded_ones(version, module):
    recorded = json.loads((FIXTURES / f"format-{version}" / "stored-names.json").read_text())
    assert {name: sorted(attributes) for name, (_, attributes) in module.STORED_CLASSES.items()} == {
        name: sorted(field_names) for name, field_names in recorded.items()
    }


def test_class_table_maps_every_field_of_every_class():
    for name, (cls, attributes) in format_v3.STORED_CLASSES.items():
        assert sorted(attributes.values()) == sorted(field.name for field in fields(cls) if field.init), name
