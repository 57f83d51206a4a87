"""The entry point of attribution, for every type of estimator."""

from collections.abc import Iterator
from functools import singledispatch

from duckrt.attribution.candidates import explain_candidates
from duckrt.attribution.explanation import Explanation
from duckrt.attribution.scalar import explain_scalar
from duckrt.attribution.series import explain_series
from duckrt.attribution.zero_shot import explain_zero_shot
from duckrt.encoding.context import EncodingContext
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.backbone import Backbone
from duckrt.heads.candidates.estimator import CandidateEstimator
from duckrt.heads.estimator import Estimator
from duckrt.heads.scalar import ScalarEstimator
from duckrt.heads.series.estimator import SeriesEstimator
from duckrt.heads.zero_shot import ZeroShotEstimator
from duckrt.tasks.query import PredictionQuery


@singledispatch
def explain_predictions(
    estimator: Estimator,
    query: PredictionQuery,
    context: EncodingContext,
    query_rows: QueryRows,
    backbone: Backbone,
    k: int,
) -> Iterator[tuple[QueryRows, Explanation]]:
    """Yield explanations in batches, each with the rows that its `query_index` column refers to.

    `k` is the length of a ranking.
    """
    raise NotImplementedError(f"No attribution method is registered for {type(estimator).__name__}")


explain_predictions.register(ScalarEstimator, explain_scalar)
explain_predictions.register(CandidateEstimator, explain_candidates)
explain_predictions.register(ZeroShotEstimator, explain_zero_shot)
explain_predictions.register(SeriesEstimator, explain_series)
