"""The classes of format 2 that hold the reference statistics of rt_drift."""

from duckrt.features.drift.reference import ColumnReference, DriftReference, TableReference
from duckrt.features.drift.summaries import ValueSummary
from duckrt.serialization.codec import ClassTable

_STORED_FIELDS = {
    "DriftReference": (DriftReference, ("time", "window_length", "tables")),
    "TableReference": (TableReference, ("table", "row_count", "expected_counts", "past_log_ratios", "columns")),
    "ColumnReference": (ColumnReference, ("column", "kind", "history", "recent", "past_distances")),
    "ValueSummary": (
        ValueSummary,
        ("row_count", "value_count", "zero_count", "quantiles", "log_mean", "log_std", "categories"),
    ),
}

STORED_CLASSES: ClassTable = {
    name: (cls, {field: field for field in fields}) for name, (cls, fields) in _STORED_FIELDS.items()
}
