"""The value vectors of the built-in model's base rate, additive score, feature and label cells.

They have the same meaning in every database, which is why a small pretrained model transfers.
The scale factors are those of pretraining, so changing one requires a new checkpoint.
"""

from collections.abc import Mapping

import numpy as np

from duckrt.features.target import TargetDistribution, logit
from duckrt.features.target_statistics import TargetStatistics
from duckrt.model.channels import (
    VALUE_WIDTH,
    AdditiveScoreChannel,
    BaseRateChannel,
    FeatureChannel,
    LabelChannel,
    encode_sample_size,
)

ChannelValues = Mapping[int, np.ndarray | float]

MAX_ADDITIVE_SCORE = 10
MAX_RATE_RATIO = 50  # a bin's rate of either class is at least the overall rate divided by this


def stack_channels(cell_count: int, channels: ChannelValues) -> np.ndarray:
    """[cell_count, VALUE_WIDTH] float32, with zeros in the channels that are not given."""
    values = np.zeros((cell_count, VALUE_WIDTH), np.float32)
    for channel, channel_values in channels.items():
        values[:, channel] = channel_values
    return values


def build_label_channels(target: TargetDistribution, labels: np.ndarray) -> ChannelValues:
    """The channels of a label cell that depend on the label's value."""
    return {LabelChannel.VALUE: target.standardize(labels), LabelChannel.IS_POSITIVE: target.is_positive(labels) - 0.5}


def build_base_rate_values(target: TargetDistribution, time_gaps: np.ndarray) -> np.ndarray:
    """`time_gaps` [rows] holds the time units from each row's reference time to its query time."""
    channels: dict[int, np.ndarray | float] = {
        BaseRateChannel.POSITIVE_RATE: 2 * target.positive_rate - 1,
        BaseRateChannel.SAMPLE_SIZE: encode_sample_size(target.row_count),
        BaseRateChannel.TIME_GAP: np.log1p(time_gaps) / 2,
        BaseRateChannel.IS_INTEGER: target.is_integer,
    }
    if target.is_binary:
        channels[BaseRateChannel.BASELINE] = logit(target.positive_rate) / 2
    else:
        quantile_channels = (BaseRateChannel.BASELINE, BaseRateChannel.P10, BaseRateChannel.MEDIAN, BaseRateChannel.P90)
        channels.update(zip(quantile_channels, target.standardize(np.array(target.quantiles[:-1])), strict=True))
    return stack_channels(len(time_gaps), channels)


def build_score_values(statistics: TargetStatistics, features: np.ndarray, target: TargetDistribution) -> np.ndarray:
    """[rows, VALUE_WIDTH]: the additive score cell of each row of `features`."""
    scores = np.clip(statistics.predict_scores(features), -MAX_ADDITIVE_SCORE, MAX_ADDITIVE_SCORE)
    channels: dict[int, np.ndarray | float] = {
        AdditiveScoreChannel.EXPLAINED_VARIANCE: 2 * np.sqrt(statistics.explained_variance),
        AdditiveScoreChannel.SAMPLE_SIZE: encode_sample_size(statistics.row_count),
    }
    if target.is_binary:
        channels[AdditiveScoreChannel.SCORE] = scores / 2
        channels[AdditiveScoreChannel.P10] = (scores - logit(target.positive_rate)) / 2
        channels[AdditiveScoreChannel.POSITIVE_RATE] = np.tanh(scores / 2)
    else:
        knots = statistics.score_knots
        p10, median, p90, positive_rate = (np.interp(scores, knots, outcome) for outcome in statistics.score_outcomes.T)
        extrapolation = np.maximum(scores - knots[-1], 0)
        channels[AdditiveScoreChannel.SCORE] = scores
        channels[AdditiveScoreChannel.P10] = p10 + extrapolation
        channels[AdditiveScoreChannel.MEDIAN] = median + extrapolation
        channels[AdditiveScoreChannel.P90] = p90 + extrapolation
        channels[AdditiveScoreChannel.POSITIVE_RATE] = 2 * positive_rate - 1
    return stack_channels(len(features), channels)


def build_feature_values(
    statistics: TargetStatistics, features: np.ndarray, feature_index: int, target: TargetDistribution
) -> np.ndarray:
    """[rows, VALUE_WIDTH]: the cell of feature `feature_index` for each row of `features`."""
    assert statistics.additive
    values = features[:, feature_index]
    binned_mean = statistics.binned_means[feature_index]
    shifts = binned_mean.interpolate_mean(values)
    if target.is_binary:
        rate = target.sampled_positive_rate
        bin_rates = np.clip(rate + shifts / 2, rate / MAX_RATE_RATIO, 1 - (1 - rate) / MAX_RATE_RATIO)
        shifts = (logit(bin_rates) - logit(rate)) / 2
    is_label_valued = feature_index in statistics.label_feature_indices
    channels: ChannelValues = {
        FeatureChannel.TARGET_SHIFT: 1.5 * shifts,
        FeatureChannel.RANK: binned_mean.interpolate_rank(values),
        FeatureChannel.STRENGTH: 2 * np.sqrt(binned_mean.explained_variance),
        FeatureChannel.IS_MISSING: np.isnan(values),
        FeatureChannel.LABEL_VALUE: np.nan_to_num(values) if is_label_valued else 0,
        FeatureChannel.ADDITIVE_EFFECT: 4 * statistics.additive.compute_effect(values, feature_index),
        FeatureChannel.SLOPE: 2 * binned_mean.rank_correlation,
        FeatureChannel.LOG_PRIOR: np.log(statistics.priors[feature_index]),
    }
    return stack_channels(len(values), channels)
