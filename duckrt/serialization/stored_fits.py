"""The records that an rt_fit table holds."""

from dataclasses import dataclass, field

from duckrt.common.model_options import ModelOptions
from duckrt.features.drift.reference import DriftReference
from duckrt.heads.estimator import Estimator
from duckrt.model.config import ModelConfig
from duckrt.serialization.fingerprint import QueryFingerprint
from duckrt.serialization.hash_check import FORMAT_1_HASH_PROBE
from duckrt.serialization.input_columns import InputColumn
from duckrt.serialization.stored_schema import StoredSchema
from duckrt.serialization.weights import WeightsReference
from duckrt.tasks.query import MissingPattern


@dataclass
class ModelMetadata:
    fingerprint: QueryFingerprint
    schema: StoredSchema
    options: ModelOptions
    config: ModelConfig
    k: int
    weights_reference: WeightsReference | None = None  # None if the table embeds the weights
    finetuning_summary: str | None = None  # the notice that fine-tuning gave
    missing_pattern: MissingPattern = MissingPattern.NEWEST
    updates_open_rows: bool = False
    anchors_open_rows: bool = False
    input_columns: list[InputColumn] = field(default_factory=list)  # of the last fit
    hash_probe: str = FORMAT_1_HASH_PROBE
    drift_reference: DriftReference | None = None  # None in format 1


@dataclass(frozen=True)
class FitKey:
    """Identifies the task of a call that an estimator was fitted for."""

    step: int = 1
    predicts_definedness: bool = False  # whether it gives `probability_defined`
    fold: int | None = None  # the cross-validation fold that was held out


@dataclass
class StoredFit:
    key: FitKey
    cutoff_time: int  # the estimator has read no data after this time
    estimator: Estimator


@dataclass
class StoredFits:
    fits: list[StoredFit]
