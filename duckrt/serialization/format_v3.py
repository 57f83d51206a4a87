"""Format 3 of rt_fit tables: format 2, and the classes and fields listed here.

Each added field's default gives the behaviour of the earlier formats, so this one class table reads them all.
"""

from duckrt.encoding.label_history import LabelHistory
from duckrt.features.series.peer_index import GroupIndex, PeerIndex
from duckrt.heads.series.pretrained import PretrainedForecaster
from duckrt.model.config import FORMAT_2_KEYS
from duckrt.schema.model import NestedField
from duckrt.serialization import format_v2
from duckrt.serialization.codec import ClassTable, extend_class_table

_ADDED_CLASSES: ClassTable = {
    "NestedField": (NestedField, {name: name for name in ("column", "paths", "summary", "list_name")}),
    "LabelHistory": (
        LabelHistory,
        {name: name for name in ("path", "window_length", "end_time", "available_times", "groupings", "peers")},
    ),
    "PretrainedForecaster": (PretrainedForecaster, {name: name for name in ("target", "peers", "end_time", "weights")}),
    "PeerIndex": (PeerIndex, {"ratios": "ratios", "group_indices": "group_indices"}),
    "GroupIndex": (GroupIndex, {"grouping": "grouping", "group_keys": "group_keys", "ratios": "ratios"}),
}

# Stored class name -> stored field name -> attribute
_ADDED_FIELDS: dict[str, dict[str, str]] = {
    "About": {"anchors_open_rows": "anchors_open_rows"},
    "ChoicePredictor": {"encoded_candidate_count": "encoded_candidate_count"},
    "SeriesModel": {"pretrained": "pretrained"},
    "StoredColumn": {"nested_field": "nested_field"},
    "ModelConfig": FORMAT_2_KEYS,
    "Summary": {"activity_links": "activity_links"},
    "Reader": {"history": "history"},
}

STORED_CLASSES = extend_class_table(format_v2.STORED_CLASSES, _ADDED_CLASSES, _ADDED_FIELDS)
