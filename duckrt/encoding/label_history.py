"""Reads an entity's earlier labels as a series of equal windows, with the index of its peers in each."""

from dataclasses import dataclass, replace

import numpy as np

from duckrt.common.ragged import concatenate_ranges
from duckrt.common.subsampling import select_evenly_spaced
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.history_values import HistoryWindows, count_lags, to_levels
from duckrt.features.calculator import FeatureCalculator
from duckrt.features.series.groupings import Grouping, fetch_group_keys, list_groupings
from duckrt.features.series.peer_index import PeerIndex
from duckrt.features.target import TargetDistribution
from duckrt.graph.join_paths import JoinPath, JoinPaths
from duckrt.graph.nodes import to_int_array
from duckrt.graph.profile import DatabaseProfile
from duckrt.graph.query_rows import QueryRows
from duckrt.tasks.task import TrainingSplit

MAX_PEER_CELLS = 60_000  # entities × windows
MIN_PEER_ENTITIES = 400
# Label times form a grid if this fraction of their gaps are within MAX_GAP_ERROR windows of a whole number.
MIN_REGULAR_FRACTION = 0.9
MAX_GAP_ERROR = 0.15
# With more labels than this for each entity and window, the labels are events, and not a series.
MAX_LABELS_PER_WINDOW = 1.1


@dataclass
class LabelHistory:
    """A lag counts windows back from the latest label window of the fit. Later windows have negative lags."""

    path: JoinPath  # to the labels of the query row's entity
    window_length: float  # microseconds
    end_time: int  # the start of the window at lag 0
    available_times: np.ndarray  # [lags], from which all labels at that lag or an older one are known
    groupings: list[Grouping]
    peers: PeerIndex

    @classmethod
    def fit(
        cls,
        context: EncodingContext,
        split: TrainingSplit,
        profile: DatabaseProfile,
        paths: JoinPaths,
        target: TargetDistribution,
    ) -> "LabelHistory | None":
        """Return None unless each entity has a series of labels at regular times."""
        graph = context.graph
        path = _find_history_path(context)
        if path is None:
            return None
        windows = graph.workspace.fetch_arrays(
            "SELECT time, max(label_available_at) AS available_at, max(id) AS id "
            f"FROM {context.visibility.label_table} WHERE label_available_at <= {split.last_label_time} "
            "GROUP BY time ORDER BY time"
        )
        window_length = _estimate_window_length(windows["time"], context)
        if not window_length:
            return None
        history = cls(path, window_length, int(windows["time"][-1]), np.zeros(0), [], PeerIndex(np.zeros(0), []))
        lags = history._to_lags(windows["time"])
        lag_count = min(int(lags[0]) + 1, count_lags(window_length))
        available_times = np.zeros(lag_count, np.int64) + windows["available_at"].min()
        np.maximum.at(available_times, lags.clip(max=lag_count - 1), windows["available_at"])
        history.available_times = np.maximum.accumulate(available_times[::-1])[::-1]

        entity_rows = _select_entity_rows(context, split, profile, path, lag_count)
        entity_rows = replace(entity_rows, visible_label_count=np.full(len(entity_rows), windows["id"].max() + 1))
        calculator = FeatureCalculator(graph, profile, context.visibility, entity_rows)
        indices, label_lags, labels = history._fetch_labels(context, calculator)
        matrix = _scatter_labels(indices, label_lags, labels, (len(entity_rows), lag_count))
        if (label_lags < lag_count).sum() > MAX_LABELS_PER_WINDOW * np.isfinite(matrix).sum():
            return None
        entity_paths = [each for each in paths.ancestor_paths if len(each.parent_links) >= len(path.parent_links)]
        groupings = [each for each in list_groupings(graph, profile, entity_paths) if each != _get_own_grouping(path)]
        groups = fetch_group_keys(graph, calculator, entity_rows, groupings)
        history.peers = PeerIndex.fit(to_levels(matrix, target), groups)
        # A prediction reads only the groupings that were kept.
        for index, group_index in enumerate(history.peers.group_indices):
            history.groupings.append(groupings[group_index.grouping])
            group_index.grouping = index
        return history

    def fetch_windows(self, context: EncodingContext, profile: DatabaseProfile, rows: QueryRows) -> HistoryWindows:
        calculator = FeatureCalculator(context.graph, profile, context.visibility, rows)
        indices, label_lags, labels = self._fetch_labels(context, calculator)
        row_lags = self._to_lags(rows.time)
        # The origin is the latest earlier window in which the entity or the fitted peers have a visible label.
        origins = np.searchsorted(-self.available_times, -rows.cutoff_time)
        np.minimum.at(origins, indices, label_lags)
        origins = np.maximum(origins, row_lags + 1)
        label_lags = label_lags - origins[indices]
        oldest_lag = max(label_lags.max(initial=0), len(self.available_times) - 1 - origins.min())
        lag_count = min(int(oldest_lag) + 1, count_lags(self.window_length))
        own = _scatter_labels(indices, label_lags, labels, (len(rows), lag_count))

        groups = fetch_group_keys(context.graph, calculator, rows, self.groupings)
        peers = self.peers.compute_factors(groups, origins, lag_count, self.window_length)
        steps = origins - row_lags + context.visibility.forecast_step - 1
        origin_times = self.end_time - np.round(origins * self.window_length).astype(np.int64)
        return HistoryWindows(own, peers, steps, self.window_length, origin_times)

    def _to_lags(self, times: np.ndarray) -> np.ndarray:
        return np.floor((self.end_time - times) / self.window_length + 0.5).astype(np.int64)

    def _fetch_labels(
        self, context: EncodingContext, calculator: FeatureCalculator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the query row's index, the lag and the value of each visible label, from the earliest known."""
        history = calculator.fetch_label_history(self.path)
        starts = np.maximum(history.start, history.end - 2 * count_lags(self.window_length))
        counts = history.end - starts
        positions = concatenate_ranges(starts, counts)
        lags = self._to_lags(to_int_array(history.rows["time"]))
        labels = context.encode_labels(history.rows["label"])
        return np.repeat(np.arange(len(counts)), counts), lags[positions], labels[positions]


def _find_history_path(context: EncodingContext) -> JoinPath | None:
    visibility = context.visibility
    if visibility.is_forecast:
        has_own_anchors = visibility.parent_time_tolerance is not None
        return None if has_own_anchors or visibility.has_lead_times else JoinPath()
    links = context.graph.schema.get_links_from(context.graph.target_table)
    if visibility.rows_are_labels and visibility.entity_depth and len(links) == 1:
        return JoinPath((links[0].index,), (links[0].index,))
    return None


def _get_own_grouping(path: JoinPath) -> Grouping:
    return Grouping(JoinPath(path.parent_links))


def _estimate_window_length(times: np.ndarray, context: EncodingContext) -> float | None:
    """Return the mean spacing of the grid that the distinct, sorted `times` lie on, or None if there is none."""
    horizon = context.visibility.horizon
    if len(times) <= 1:
        return float(horizon.micros) if horizon and len(times) else None
    gaps = np.diff(times)
    window_counts = gaps / (horizon.micros if horizon and context.visibility.is_forecast else np.median(gaps))
    rounded_counts = np.maximum(np.round(window_counts), 1)
    is_regular = np.abs(window_counts - rounded_counts) < MAX_GAP_ERROR * np.sqrt(rounded_counts)
    if is_regular.mean() < MIN_REGULAR_FRACTION:
        return None
    return float(gaps[is_regular].sum() / rounded_counts[is_regular].sum())


def _select_entity_rows(
    context: EncodingContext, split: TrainingSplit, profile: DatabaseProfile, path: JoinPath, lag_count: int
) -> QueryRows:
    """Return the latest training row of each sampled entity."""
    rows = split.train_rows[::-1]
    entity_ids = FeatureCalculator(context.graph, profile, context.visibility, rows).find_ancestors(path.parent_links)
    _, indices = np.unique(entity_ids, return_index=True)
    return rows[indices[select_evenly_spaced(0, len(indices), max(MAX_PEER_CELLS // lag_count, MIN_PEER_ENTITIES))]]


def _scatter_labels(indices: np.ndarray, lags: np.ndarray, labels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """[rows, lags], with NaN where a row has no label. Of several labels in one window, the last is kept."""
    matrix = np.full(shape, np.nan)
    is_kept = (lags >= 0) & (lags < shape[1])
    matrix[indices[is_kept], lags[is_kept]] = labels[is_kept]
    return matrix
