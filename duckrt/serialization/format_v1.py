"""Format 1 of rt_fit tables: each stored class name, its Python class, and stored field name -> attribute.

The stored names are in users' tables, so they never change. Classes and attributes can be renamed freely.
"""

from duckrt.common.model_options import ModelOptions
from duckrt.common.scaling import AsinhScaler
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.encoding.fitted_feature import FeatureCorrelation, FittedFeature
from duckrt.encoding.rtj.calibration import RtjCalibration
from duckrt.encoding.rtj.statistics import DatabaseStatistics, Moments, TableStatistics
from duckrt.features.additive import AdditiveModel
from duckrt.features.selection import BinnedTargetMean
from duckrt.features.specs import ColumnExpression, FeatureSpec
from duckrt.features.target import TargetDistribution
from duckrt.features.target_statistics import TargetStatistics
from duckrt.features.text_encoders import EmbeddingRidgeEncoder, TargetEncoder
from duckrt.graph.join_paths import JoinPath
from duckrt.graph.profile import ColumnProfile, DatabaseProfile, TableProfile
from duckrt.heads.candidates.class_scorer import ClassScorer
from duckrt.heads.candidates.estimator import CandidateEstimator
from duckrt.heads.candidates.gbdt import CandidateGbdt
from duckrt.heads.candidates.generation import CandidateGenerator
from duckrt.heads.candidates.listwise import ListwiseHead
from duckrt.heads.candidates.sources import CandidateSource
from duckrt.heads.candidates.vocabulary import LabelDomain
from duckrt.heads.ensemble import CalibratedEnsemble
from duckrt.heads.gbdt import GbdtModel
from duckrt.heads.probe import LinearProbe
from duckrt.heads.rtj_state import RtjState
from duckrt.heads.scalar import ScalarEstimator
from duckrt.heads.zero_shot import ZeroShotEstimator
from duckrt.model.config import ModelConfig
from duckrt.sampler.builtin import SamplingStep
from duckrt.serialization.codec import ClassTable
from duckrt.serialization.stored_fits import FitKey, ModelMetadata, StoredFit, StoredFits
from duckrt.serialization.stored_schema import StoredColumn, StoredLink, StoredSchema, StoredTable
from duckrt.serialization.weights import WeightsReference

STORED_CLASSES: ClassTable = {
    "About": (
        ModelMetadata,
        {
            "question": "fingerprint",
            "structure": "schema",
            "options": "options",
            "config": "config",
            "k": "k",
            "reference": "weights_reference",
            "finetuning": "finetuning_summary",
        },
    ),
    "Reference": (WeightsReference, {"name": "name", "digest": "digest"}),
    "ModelConfig": (
        ModelConfig,
        {
            "num_blocks": "num_blocks",
            "d_model": "d_model",
            "d_text": "d_text",
            "num_heads": "num_heads",
            "d_ff": "d_ff",
            "embedder": "embedder",
            "cell_style": "cell_style",
            "value_width": "value_width",
            "number_outputs": "number_outputs",
            "roles": "roles",
            "shortcut": "shortcut",
            "booleans": "booleans",
            "cells": "cells",
        },
    ),
    "ModelOptions": (
        ModelOptions,
        {
            "model": "model",
            "head": "head",
            "cells": "cells",
            "seed": "seed",
            "device": "device",
            "level": "level",
            "precision": "precision",
            "local_cells": "local_cells",
            "width": "width",
            "recency": "recency",
            "samples": "samples",
            "tier_arguments": "rtj_arguments",
        },
    ),
    "Structure": (StoredSchema, {"tables": "tables", "links": "links"}),
    "StoredLink": (
        StoredLink,
        {"child": "child", "columns": "columns", "parent": "parent", "parent_columns": "parent_columns"},
    ),
    "StoredTable": (StoredTable, {"name": "name", "columns": "columns", "key": "key", "time": "time"}),
    "StoredColumn": (
        StoredColumn,
        {
            "name": "name",
            "type": "type",
            "index": "index",
            "is_read": "is_read",
            "is_skipped": "is_skipped",
            "reads_as": "reads_as",
            "decimal_mark": "decimal_mark",
        },
    ),
    "Fits": (StoredFits, {"fits": "fits"}),
    "Fit": (StoredFit, {"purpose": "key", "seen": "cutoff_time", "predictor": "estimator"}),
    "MeaningPredictor": (ZeroShotEstimator, {"scalar": "scalar", "phrases": "phrases", "classes": "classes"}),
    "ScalarPredictor": (
        ScalarEstimator,
        {
            "reader": "extractor",
            "evidence": "target_statistics",
            "trees": "trees",
            "blend": "ensemble",
            "published": "rtj_state",
        },
    ),
    "Published": (RtjState, {"statistics": "statistics", "calibration": "calibration"}),
    "Calibration": (
        RtjCalibration,
        {"slope": "slope", "intercept": "intercept", "offsets": "quantile_offsets", "is_fitted": "is_fitted"},
    ),
    "Statistics": (DatabaseStatistics, {"tables": "tables", "dates": "dates", "label": "label"}),
    "Moments": (Moments, {"mean": "mean", "deviation": "standard_deviation"}),
    "TableStatistics": (TableStatistics, {"columns": "columns", "has_identifier": "has_identifier"}),
    "Blend": (
        CalibratedEnsemble,
        {
            "tree_weight": "tree_weight",
            "slope": "slope",
            "intercept": "intercept",
            "widenings": "conformal_offsets",
            "mean_factor": "mean_factor",
            "rounds_median": "rounds_median",
            "probe": "probe",
        },
    ),
    "Probe": (LinearProbe, {"centre": "center", "weights": "weights"}),
    "Trees": (GbdtModel, {"text": "model_text", "rounds": "round_count", "tilt": "logit_offset"}),
    "Evidence": (
        TargetStatistics,
        {
            "curves": "binned_means",
            "label_columns": "label_feature_indices",
            "priors": "priors",
            "additive": "additive",
            "score_knots": "score_knots",
            "score_outcomes": "score_outcomes",
            "explained": "explained_variance",
            "count": "row_count",
        },
    ),
    "Additive": (
        AdditiveModel,
        {
            "knots": "knots",
            "ranks": "ranks",
            "first_effects": "first_stage_effects",
            "effects": "effects",
            "pairs": "interaction_factors",
            "pair_weights": "interaction_weights",
            "intercept": "intercept",
        },
    ),
    "Curve": (
        BinnedTargetMean,
        {
            "knots": "knots",
            "means": "means",
            "ranks": "ranks",
            "missing": "missing_mean",
            "strength": "explained_variance",
            "slope": "rank_correlation",
        },
    ),
    "Reader": (
        FeatureExtractor,
        {
            "profile": "profile",
            "target": "target",
            "features": "features",
            "steps": "steps",
            "leanings": "correlations",
            "embedded": "embedded_columns",
            "rivals": "effective_feature_count",
        },
    ),
    "Leaning": (FeatureCorrelation, {"table": "table", "column": "column", "equals": "equals", "slope": "correlation"}),
    "Step": (
        SamplingStep,
        {
            "move": "move",
            "source": "source_step",
            "link": "link_index",
            "table": "table_index",
            "width": "fanout",
            "columns": "column_indices",
            "cells": "cells_per_row",
            "tier": "tier",
        },
    ),
    "Feature": (
        FittedFeature,
        {"summary": "spec", "tokens": "target_encoder", "meaning": "embedding_encoder", "prior": "prior"},
    ),
    "MeaningEncoder": (EmbeddingRidgeEncoder, {"centre": "center", "weights": "weights"}),
    "TokenEncoder": (TargetEncoder, {"split": "splits_words", "vocabulary": "vocabulary", "effects": "effects"}),
    "Summary": (
        FeatureSpec,
        {"source": "source", "route": "path", "statistic": "statistic", "window": "window", "measure": "expression"},
    ),
    "Measure": (
        ColumnExpression,
        {"table": "table", "column": "column", "how": "transform", "equals": "equals", "via": "via_link"},
    ),
    "Route": (JoinPath, {"ups": "parent_links", "downs": "child_links"}),
    "Target": (
        TargetDistribution,
        {
            "is_binary": "is_binary",
            "count": "row_count",
            "rate": "positive_rate",
            "scale": "scale",
            "quantiles": "quantiles",
            "is_whole": "is_integer",
            "tilt": "logit_offset",
        },
    ),
    "Scale": (AsinhScaler, {"centre": "center", "unit": "unit", "mean": "mean", "spread": "std"}),
    "Profile": (DatabaseProfile, {"tables": "tables", "unit": "time_unit"}),
    "TableProfile": (
        TableProfile,
        {"rows": "row_count", "columns": "columns", "optional_links": "optional_links", "median_time": "median_time"},
    ),
    "ColumnProfile": (
        ColumnProfile,
        {"kind": "kind", "scale": "scale", "common": "frequent_values", "shares": "frequencies"},
    ),
    "ChoicePredictor": (
        CandidateEstimator,
        {
            "proposer": "generator",
            "scalar": "pair_estimator",
            "columns": "feature_indices",
            "trees": "trees",
            "head": "head",
        },
    ),
    "Listwise": (
        ListwiseHead,
        {
            "weights": "weights",
            "rest": "remainder_bias",
            "state_centre": "state_mean",
            "state_weights": "state_weights",
        },
    ),
    "PairTrees": (CandidateGbdt, {"groups": "group_models"}),
    "Proposer": (CandidateGenerator, {"domain": "domain", "sources": "sources", "leanings": "class_scorer"}),
    "Leanings": (
        ClassScorer,
        {
            "priors": "class_priors",
            "codes": "class_codes",
            "numbers": "numeric_specs",
            "edges": "bin_edges",
            "weights": "ridge_weights",
            "texts": "text_features",
        },
    ),
    "Source": (CandidateSource, {"route": "path", "to_item": "item_links", "alike": "shared_category"}),
    "Domain": (
        LabelDomain,
        {
            "type": "value_type",
            "is_list": "is_ranking",
            "classes": "classes",
            "table": "table_index",
            "key": "key_column_index",
        },
    ),
    "Purpose": (FitKey, {"step": "step", "is_defined": "predicts_definedness", "fold": "fold"}),
}
