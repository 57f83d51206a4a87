"""The stored classes of the series model, which are part of format 2."""

from duckrt.features.series.covariate_effects import CovariateEffect
from duckrt.features.series.decomposition import SeriesDecomposition
from duckrt.features.series.groupings import Grouping
from duckrt.features.series.own_seasons import OwnSeason
from duckrt.features.series.pooled_seasons import PooledIndex
from duckrt.heads.series.blend import BlendWeights, SeriesBlend
from duckrt.heads.series.estimator import SeriesEstimator
from duckrt.heads.series.intervals import SeriesIntervals
from duckrt.heads.series.model import SeriesModel
from duckrt.heads.series.regressor import SeriesRegressor
from duckrt.serialization.codec import ClassTable
from duckrt.tasks.covariates import CovariateSpec


def _keep_names(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


STORED_CLASSES: ClassTable = {
    "SeriesEstimator": (SeriesEstimator, _keep_names("relational model blend")),
    "SeriesModel": (
        SeriesModel,
        _keep_names(
            "decomposition groupings covariate_specs relational_specs regressor intervals min_label is_integer "
            "rounds_median"
        ),
    ),
    "SeriesBlend": (SeriesBlend, _keep_names("mean median")),
    "BlendWeights": (BlendWeights, _keep_names("first_step later_steps")),
    "SeriesRegressor": (
        SeriesRegressor,
        _keep_names(
            "is_binary linear_weights median_ratio mean_trees median_trees mean_tree_weight median_tree_weight "
            "mean_factor"
        ),
    ),
    "SeriesIntervals": (SeriesIntervals, _keep_names("term_ranges spread_weights bin_edges error_quantiles")),
    "SeriesDecomposition": (
        SeriesDecomposition,
        _keep_names(
            "is_binary is_total offset is_flipped max_value typical_level covariate_effect pooled_indices "
            "own_seasons trend_times pooled_trends"
        ),
    ),
    "PooledIndex": (
        PooledIndex,
        _keep_names("period bandwidth grouping group_keys times actual_totals expected_totals strengths"),
    ),
    "OwnSeason": (OwnSeason, _keep_names("period signal_variance")),
    "CovariateEffect": (CovariateEffect, _keep_names("coefficients means units")),
    "Grouping": (Grouping, _keep_names("path column")),
    "CovariateSpec": (
        CovariateSpec,
        _keep_names("table start_column end_column value_column equals is_mean is_logarithm"),
    ),
}
