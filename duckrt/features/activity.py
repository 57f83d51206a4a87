"""Features of an entity's activity in all its event tables together, such as the time since its last event of any kind.

Each is a function of ordinary event features, its components. Trees would need many splits to approximate it.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from duckrt.features.calculator import RawFeatures
from duckrt.features.specs import COUNT_WINDOWS, UNBOUNDED_WINDOW, FeatureSource, FeatureSpec, Statistic
from duckrt.graph.join_paths import JoinPath


def list_activity_specs(specs: list[FeatureSpec], entity_depth: int) -> list[FeatureSpec]:
    """Combine the timed child tables of the entity, which is `entity_depth` links up, if `specs` has several."""
    links_by_entity: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for spec in specs:
        path = spec.path
        is_child_table = len(path.parent_links) == entity_depth and len(path.child_links) == 1
        if spec.source == FeatureSource.EVENTS and spec.statistic == Statistic.RECENCY and is_child_table:
            links_by_entity[path.parent_links] += path.child_links
    activity_specs = []
    for parent_links, links in links_by_entity.items():
        if len(links) > 1:
            statistics = [(Statistic.COUNT, window) for window in COUNT_WINDOWS]
            statistics += [
                (statistic, UNBOUNDED_WINDOW) for statistic in (Statistic.RECENCY, Statistic.TENURE, Statistic.SPAN)
            ]
            activity_specs += [
                FeatureSpec(FeatureSource.EVENTS, JoinPath(parent_links), *pair, activity_links=tuple(links))
                for pair in statistics
            ]
    return activity_specs


def list_components(spec: FeatureSpec) -> list[FeatureSpec]:
    """Return the features that `spec` is computed from, which is only itself unless it is an activity feature."""
    if not spec.activity_links:
        return [spec]
    statistics = (Statistic.TENURE, Statistic.RECENCY) if spec.statistic == Statistic.SPAN else (spec.statistic,)
    return [
        FeatureSpec(FeatureSource.EVENTS, JoinPath(spec.path.parent_links, (link_index,)), statistic, spec.window)
        for statistic in statistics
        for link_index in spec.activity_links
    ]


def compute_with_activity(specs: list[FeatureSpec], compute: Callable[[list[FeatureSpec]], RawFeatures]) -> RawFeatures:
    """Compute `specs` with one call of `compute`, which accepts all features but those of activity."""
    components = {index: list_components(spec) for index, spec in enumerate(specs) if spec.activity_links}
    # A component holds the column of its activity feature, so that the other features are not copied.
    computed_specs = [components[index][0] if index in components else spec for index, spec in enumerate(specs)]
    listed_specs = set(computed_specs)
    computed_specs += dict.fromkeys(part for parts in components.values() for part in parts if part not in listed_specs)
    raw_features = compute(computed_specs)
    columns = {spec: index for index, spec in enumerate(computed_specs)}
    combined = {
        index: _combine(specs[index].statistic, raw_features.numbers[:, [columns[part] for part in parts]])
        for index, parts in components.items()
    }
    for index, values in combined.items():
        raw_features.numbers[:, index] = values
    raw_features.numbers = raw_features.numbers[:, : len(specs)]
    return raw_features


def _combine(statistic: str, components: np.ndarray) -> np.ndarray:
    """[rows, components] -> [rows]"""
    if statistic == Statistic.COUNT:  # a geometric mean, so that the largest table does not decide it
        return np.expm1(np.log1p(components, dtype=np.float64).mean(1))
    latest_ages = np.fmin.reduce(components, 1)
    earliest_ages = np.fmax.reduce(components, 1)
    if statistic == Statistic.SPAN:
        return earliest_ages - latest_ages
    return latest_ages if statistic == Statistic.RECENCY else earliest_ages
