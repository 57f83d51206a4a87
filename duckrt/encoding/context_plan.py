"""Plans contexts without labels, for estimators that supply their own features and label values."""

from dataclasses import dataclass

import numpy as np

from duckrt.encoding.context import EncodingContext
from duckrt.encoding.encoder import get_encoder_class
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.encoding.rtj.statistics import DatabaseStatistics
from duckrt.features.target import TargetDistribution
from duckrt.tasks.task import TrainingSplit


@dataclass
class ContextPlan:
    extractor: FeatureExtractor  # a profile and sampling steps, with no features
    database_statistics: DatabaseStatistics | None  # RT-J's normalization


def fit_context_plan(context: EncodingContext, split: TrainingSplit) -> ContextPlan:
    """Profile the database and plan the sampling for the training rows of `split`, whose labels are not read.

    Until the caller replaces it, the target is binary with no positive row.
    """
    context.options.validate(context.config)
    negatives = np.zeros(len(split.train_rows))
    target = TargetDistribution.from_labels(negatives, is_binary=True)
    extractor = FeatureExtractor.fit_without_features(context, split, target)
    return ContextPlan(extractor, get_encoder_class(context.config).fit_layout(context, split, extractor, negatives))
