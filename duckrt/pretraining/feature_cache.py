"""Shares one profile and one feature matrix between all the fits that are mined from one call."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import numpy as np
import pyarrow as pa

from duckrt.encoding.context import EncodingContext
from duckrt.features.calculator import LabelEncoder, RawFeatures
from duckrt.features.specs import FeatureSource, FeatureSpec
from duckrt.graph.profile import DatabaseProfile
from duckrt.graph.query_rows import QueryRows

_LABEL_FREE_SOURCES = (FeatureSource.OWN, FeatureSource.EVENTS, FeatureSource.CALENDAR)


def _compute_row_keys(rows: QueryRows) -> np.ndarray:
    """[rows] byte strings of everything that a label-free feature depends on."""
    columns = np.stack([rows.cutoff_time, rows.row_id, rows.time, rows.reference_time], axis=1).astype(">i8")
    return columns.view(f"V{columns.itemsize * columns.shape[1]}").ravel()


class FeatureCache:
    """The label-free features of the union of `row_sets`. Most of their cost is for each statement, not each row."""

    def __init__(self, row_sets: Sequence[QueryRows]) -> None:
        rows = QueryRows(
            *(np.concatenate([getattr(rows, column.name) for rows in row_sets]) for column in fields(QueryRows))
        )
        self.keys, indices = np.unique(_compute_row_keys(rows), return_index=True)
        self.rows = rows[indices]
        self.profile: DatabaseProfile | None = None
        self.numbers: dict[FeatureSpec, np.ndarray] = {}  # each [rows]
        self.texts: dict[FeatureSpec, pa.ChunkedArray] = {}
        self.ancestors: dict[tuple[int, ...], np.ndarray] = {}

    def find_rows(self, rows: QueryRows) -> np.ndarray:
        keys = _compute_row_keys(rows)
        indices = np.searchsorted(self.keys, keys)
        assert (self.keys[indices] == keys).all()
        return indices

    def add_features(self, specs: list[FeatureSpec], features: RawFeatures) -> None:
        self.numbers.update(zip(specs, features.numbers.T, strict=True))
        self.texts |= {specs[index]: strings for index, strings in features.texts.items()}
        self.ancestors |= features.ancestors


@dataclass
class CachingContext(EncodingContext):
    """Reads features from `cache`, which must hold every row. All fits get the profile of the first one."""

    cache: FeatureCache = field(kw_only=True)

    @classmethod
    def from_context(cls, context: EncodingContext, cache: FeatureCache) -> "CachingContext":
        return cls(**{each.name: getattr(context, each.name) for each in fields(context) if each.init}, cache=cache)

    def build_profile(self, cutoff_time: int, reference_time: int) -> DatabaseProfile:
        self.cache.profile = self.cache.profile or super().build_profile(cutoff_time, reference_time)
        return self.cache.profile

    def compute_features(
        self, profile: DatabaseProfile, rows: QueryRows, specs: list[FeatureSpec], encode_labels: LabelEncoder
    ) -> RawFeatures:
        cache = self.cache
        if missing := [spec for spec in specs if spec.source in _LABEL_FREE_SOURCES and spec not in cache.numbers]:
            cache.add_features(missing, super().compute_features(profile, cache.rows, missing, encode_labels))
        row_indices = cache.find_rows(rows)
        numbers = np.empty((len(rows), len(specs)), np.float32, order="F")
        label_indices = []
        for index, spec in enumerate(specs):
            if spec.source in _LABEL_FREE_SOURCES:
                numbers[:, index] = cache.numbers[spec][row_indices]
            else:
                label_indices.append(index)
        label_specs = [specs[index] for index in label_indices]
        numbers[:, label_indices] = super().compute_features(profile, rows, label_specs, encode_labels).numbers
        texts = {index: cache.texts[spec].take(row_indices) for index, spec in enumerate(specs) if spec in cache.texts}
        return RawFeatures(numbers, texts, {links: ids[row_indices] for links, ids in cache.ancestors.items()})
