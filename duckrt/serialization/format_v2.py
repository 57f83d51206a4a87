"""Format 2 of rt_fit tables: format 1, and the classes and fields listed here."""

from duckrt.schema.model import Backfill
from duckrt.schema.time_encodings import TimeEncoding
from duckrt.serialization import format_v1, format_v2_drift, format_v2_series
from duckrt.serialization.codec import ClassTable, extend_class_table
from duckrt.serialization.input_columns import InputColumn

_ADDED_CLASSES: ClassTable = {
    **format_v2_drift.STORED_CLASSES,
    **format_v2_series.STORED_CLASSES,
    "Backfill": (Backfill, {"end_time": "end_time", "typical_delay": "typical_delay"}),
    "InputColumn": (InputColumn, {name: name for name in ("table", "column", "categories", "is_required")}),
    "TimeEncoding": (TimeEncoding, {name: name for name in ("kind", "grain", "formats", "part_indices", "dimension")}),
}

# Stored class name -> stored field name -> attribute
_ADDED_FIELDS: dict[str, dict[str, str]] = {
    "About": {
        name: name
        for name in ("drift_reference", "missing_pattern", "updates_open_rows", "input_columns", "hash_probe")
    },
    "ColumnProfile": {"spellings": "spellings"},
    "StoredColumn": {
        name: name
        for name in (
            "available_at",
            "availability_delay",
            "is_known_at_creation",
            "placeholders",
            "time_encoding",
            "real_sentinels",
        )
    },
    "StoredTable": {"arrival": "arrival", "backfill": "backfill", "row_id": "row_id"},
    "Summary": {"planned_column": "planned_column"},
}

STORED_CLASSES = extend_class_table(format_v1.STORED_CLASSES, _ADDED_CLASSES, _ADDED_FIELDS)
