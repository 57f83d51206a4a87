"""Names of candidate features. They are stored with a model and listed by rt_context, but never parsed."""

import numpy as np

from duckrt.features.descriptions import describe_feature
from duckrt.features.specs import FeatureSpec
from duckrt.graph.join_paths import JoinPath
from duckrt.graph.nodes import Graph
from duckrt.heads.candidates.class_scorer import ClassScorer
from duckrt.heads.candidates.pairs import GLOBAL_STATISTICS, CandidateFeature, CandidateStatistic
from duckrt.heads.candidates.sources import CandidateSource

_STATISTIC_NAMES = {
    CandidateStatistic.CLASS_SCORE: "all leanings",
    CandidateStatistic.CLASS_MARGIN: "lead",
    CandidateStatistic.COMPONENT_SCORE: "leaning",
    CandidateStatistic.COUNT: "count",
    CandidateStatistic.SHARE: "share",
    CandidateStatistic.FAST_DECAY_COUNT: "recent count",
    CandidateStatistic.SLOW_DECAY_COUNT: "count over a longer time",
    CandidateStatistic.OCCASION_DECAY_COUNT: "count in the last few",
    CandidateStatistic.RECENCY: "age of the last",
    CandidateStatistic.MEAN_GAP: "usual gap",
    CandidateStatistic.COOCCURRENCE: "co-occurrence",
    CandidateStatistic.GLOBAL_SHARE: "share",
    CandidateStatistic.GLOBAL_TREND: "trend",
    CandidateStatistic.GLOBAL_RECENCY: "age of the last",
    CandidateStatistic.ITEM_AGE: "age",
}
_WINDOW_NAMES = {0.25: "just now", 1.0: "lately", np.inf: "ever"}


def describe_all_interactions(source: CandidateSource, graph: Graph) -> str:
    """Names the interactions of `source` regardless of owner, such as "orders rows"."""
    if not source.is_events:
        return "known values"
    return f"{source.path.get_end_table(graph.schema, graph.target_table).name} rows"


def describe_owner_interactions(source: CandidateSource, graph: Graph) -> str:
    """Names the interactions of one row's owner, such as "orders rows of the same customers row"."""
    interactions = describe_all_interactions(source, graph)
    if source.shared_category:
        category = describe_feature(source.shared_category, graph.schema, graph.target_table, 1)
        return f"{interactions} with the same {category}"
    if source.path.parent_links:
        ancestor = source.path.get_ancestor_table(graph.schema, graph.target_table)
        return f"{interactions} of the same {ancestor.name} row"
    return interactions


def build_feature_spec(
    feature: CandidateFeature, class_scorer: ClassScorer | None, graph: Graph, time_unit: float
) -> FeatureSpec:
    """The spec that names `feature` in the pair estimator's contexts."""
    name = _STATISTIC_NAMES[feature.statistic]
    if class_scorer and feature.component_index is not None:
        name += f" of {_describe_components(class_scorer, graph, time_unit)[feature.component_index]}"
    elif feature.source and feature.statistic in GLOBAL_STATISTICS:
        name += f" among all {describe_all_interactions(feature.source, graph)}"
    elif feature.source:
        name += f" among {describe_owner_interactions(feature.source, graph)}"
    if feature.window is not None:
        name += " " + _WINDOW_NAMES.get(feature.window, f"over {feature.window:g} periods")
    path = feature.source.path if feature.source else JoinPath()
    return FeatureSpec.from_description(path, f"the candidate's {name}")


def _describe_components(class_scorer: ClassScorer, graph: Graph, time_unit: float) -> list[str]:
    descriptions = [] if class_scorer.ridge_weights is None else ["the row's summaries"]
    for feature in class_scorer.text_features:
        description = describe_feature(feature.spec, graph.schema, graph.target_table, time_unit)
        descriptions.append(f"the meaning of {description}" if feature.embedding_encoder else description)
    return descriptions
