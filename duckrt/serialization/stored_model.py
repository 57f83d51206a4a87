"""A stored model: its conversion to and from table rows, and the choice of an estimator for each query row."""

import base64
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from duckrt.common.errors import DuckrtError
from duckrt.common.model_options import ModelOptions
from duckrt.common.timestamps import format_timestamp
from duckrt.common.workspace import Workspace
from duckrt.graph.nodes import Graph
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.estimator import Estimator
from duckrt.serialization import codec
from duckrt.serialization.format_v3 import STORED_CLASSES
from duckrt.serialization.input_columns import check_input_columns
from duckrt.serialization.model_table import ModelTableRow, build_damaged_error, join_rows, split_into_rows
from duckrt.serialization.stored_fits import FitKey, ModelMetadata, StoredFit, StoredFits
from duckrt.serialization.weights import load_embedded_weights
from duckrt.tasks.query import PredictionQuery

COMPRESSION_LEVEL = 3
MAX_CAUSE_LENGTH = 120  # characters of a decoding error that a message quotes


@dataclass
class StoredModel:
    metadata: ModelMetadata
    fits: list[StoredFit]
    weights: bytes | None  # None if `metadata` refers to them

    def to_rows(self) -> list[ModelTableRow]:
        fits_json = codec.encode(StoredFits(self.fits), STORED_CLASSES)
        parts = {
            "about": codec.encode(self.metadata, STORED_CLASSES),
            "fits": base64.b64encode(zlib.compress(fits_json.encode(), COMPRESSION_LEVEL)).decode(),
        }
        if self.weights:
            parts["weights"] = base64.b64encode(self.weights).decode()
        return split_into_rows(parts)

    @classmethod
    def from_rows(cls, rows: Iterable[ModelTableRow], model_name: str) -> "StoredModel":
        parts = join_rows(rows, model_name)
        try:
            metadata = codec.decode(parts["about"], ModelMetadata, STORED_CLASSES)
            fits_json = zlib.decompress(base64.b64decode(parts["fits"]))
            fits = codec.decode(fits_json, StoredFits, STORED_CLASSES).fits
            weights = None if metadata.weights_reference else base64.b64decode(parts["weights"])
        except (ValueError, KeyError, zlib.error) as error:
            cause = f"its content cannot be decoded ({str(error)[:MAX_CAUSE_LENGTH]})"
            raise build_damaged_error(model_name, cause) from error
        return cls(metadata, fits, weights)

    def load_backbone(self, options: ModelOptions, task_type: str, workspace: Workspace, model_name: str) -> Backbone:
        if reference := self.metadata.weights_reference:
            return reference.load_backbone(options, task_type, workspace, model_name)
        return load_embedded_weights(self.weights or b"", options, workspace, model_name)

    def check_inputs(self, graph: Graph, query: PredictionQuery, now: int, model_name: str) -> None:
        """Raise an error if the estimators cannot read one of their main columns in `graph`."""
        fit_time = max(fit.cutoff_time for fit in self.fits)
        check_input_columns(self.metadata.input_columns, graph, query, fit_time, now, model_name)

    def has_fit(self, key: FitKey) -> bool:
        return any(fit.key == key for fit in self.fits)

    def assign_estimators(
        self, key: FitKey, query_rows: QueryRows, fit_times: np.ndarray, model_name: str
    ) -> Iterator[tuple[Estimator, QueryRows]]:
        """Groups `query_rows` by the latest estimator whose cutoff time is not after the row's entry in `fit_times`."""
        fits = sorted((fit for fit in self.fits if fit.key == key), key=lambda fit: fit.cutoff_time)
        cutoff_times = [fit.cutoff_time for fit in fits]
        fit_indices = np.searchsorted(cutoff_times, fit_times, "right") - 1  # [rows]
        if (fit_indices < 0).any():
            raise DuckrtError(
                f"'{model_name}' was fitted on labels that had not closed until {format_timestamp(cutoff_times[0])}, "
                f"so it cannot predict as of {format_timestamp(fit_times.min() + 1)}. "
                "Use a later anchor, select later rows, or fit at an earlier anchor."
            )
        for index in np.unique(fit_indices):
            yield fits[index].estimator, query_rows[fit_indices == index]
