"""Selects and fits the estimator for a prediction query."""

from duckrt.encoding.context import EncodingContext
from duckrt.heads.backbone import Backbone
from duckrt.heads.candidates.estimator import CandidateEstimator
from duckrt.heads.estimator import Estimator
from duckrt.heads.scalar import ScalarEstimator
from duckrt.heads.series.estimator import SeriesEstimator
from duckrt.heads.zero_shot import ZeroShotEstimator
from duckrt.tasks.query import PredictionQuery, TaskType
from duckrt.tasks.task import TrainingSplit


def fit_estimator(
    context: EncodingContext, split: TrainingSplit, query: PredictionQuery, backbone: Backbone | None
) -> Estimator:
    """With `backbone` None, no trees or calibration are fitted, as for head := 'none'."""
    if not len(split.train_rows) and ZeroShotEstimator.supports_query(context, query):
        return ZeroShotEstimator.fit(context, split, query, backbone)
    if query.task_type in (TaskType.MULTICLASS, TaskType.RANKING):
        return CandidateEstimator.fit(context, split, query, backbone)
    if context.series:
        return SeriesEstimator.fit(context, split, query, backbone)
    return ScalarEstimator.fit(context, split, query, backbone)
