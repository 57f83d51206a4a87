"""The properties of a feature that have the same meaning in every database.

The parameters in `prior_network.json` depend on the order and scale of the traits.
"""

import numpy as np

from duckrt.features.specs import INDICATOR_TRANSFORMS, UNBOUNDED_WINDOW, FeatureSource, FeatureSpec, Statistic

# Indices of traits
IS_LABEL_VALUED = 0
IS_TARGET_ENCODED = 1

_FEATURE_KINDS = (
    (FeatureSource.LABELS, (Statistic.MEAN,)),
    (FeatureSource.LABELS, (Statistic.DECAYED_MEAN,)),
    (FeatureSource.LABELS, (Statistic.MEDIAN,)),
    (FeatureSource.LABELS, (Statistic.MINIMUM, Statistic.MAXIMUM)),
    (FeatureSource.LABELS, (Statistic.YEAR_AGO,)),
    (FeatureSource.LABELS, (Statistic.STD, Statistic.RECENCY)),
    (FeatureSource.EVENTS, (Statistic.COUNT, Statistic.RATE)),
    (FeatureSource.EVENTS, (Statistic.RECENCY, Statistic.OVERDUE)),
    (FeatureSource.EVENTS, (Statistic.TENURE, Statistic.SPAN, Statistic.TREND)),
    (FeatureSource.EVENTS, (Statistic.MEAN,)),
    (FeatureSource.EVENTS, (Statistic.SUM,)),
    (FeatureSource.EVENTS, (Statistic.LAST,)),
    (FeatureSource.OWN, (Statistic.VALUE,)),
    (FeatureSource.OWN, (Statistic.AGE,)),
)


def is_label_valued(spec: FeatureSpec) -> bool:
    """Test whether the feature's values are standardized labels."""
    return spec.source == FeatureSource.LABELS and spec.statistic not in (Statistic.RECENCY, Statistic.STD)


def encode_traits(specs: list[FeatureSpec], entity_depth: int) -> np.ndarray:
    """[features, traits]. `entity_depth` is the number of links from a query row up to its entity."""

    def encode_spec(spec: FeatureSpec) -> list[float]:
        links_above_entity = max(len(spec.path.parent_links) - entity_depth, 0)
        return [
            is_label_valued(spec),
            spec.is_text,
            *(spec.source == source and spec.statistic in statistics for source, statistics in _FEATURE_KINDS),
            np.log(spec.window) / 2 if spec.window > 0 else 0,
            spec.window == UNBOUNDED_WINDOW,
            max(links_above_entity + len(spec.path.child_links) - 1, 0),
            links_above_entity > 0,
            spec.expression is not None and spec.expression.transform in INDICATOR_TRANSFORMS,
        ]

    return np.array([encode_spec(spec) for spec in specs], np.float64)
