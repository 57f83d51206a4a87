"""Generates a bounded number of candidates for each row, and computes the features of each pair."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from duckrt.common.parallel import Result, map_parallel
from duckrt.common.sorted_keys import (
    find_sorted,
    pack_keys,
    rank_within_runs,
    select_top_k,
    sort_unique,
    unpack_keys,
)
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.candidates.class_scorer import ClassScorer, ClassScores
from duckrt.heads.candidates.interaction_log import HistoryColumn, InteractionHistory, InteractionLog
from duckrt.heads.candidates.pairs import CandidateFeature, CandidatePairs, CandidateStatistic
from duckrt.heads.candidates.sources import CandidateSource, InteractionLogReader
from duckrt.heads.candidates.vocabulary import LabelDomain

BATCH_ROWS = 2048
MAX_CLASS_CANDIDATES = 10
CLASS_HISTORY_WEIGHT = 0.5  # of a class's share of the owner's history, when classes are shortlisted
# The number of items that each source contributes to a row's candidates.
PRIMARY_HISTORY_ITEMS = 60
SECONDARY_HISTORY_ITEMS = 12
COOCCURRING_ITEMS = 15
POPULAR_ITEMS = 25
# An owner's latest interactions are read individually. Older ones are only counted.
PRIMARY_HISTORY_LENGTH = 400
SECONDARY_HISTORY_LENGTH = 150
# In time units.
TREND_SHORT_WINDOW = 1.0
TREND_LONG_WINDOW = 12.0
SHARE_WINDOWS = (0.25, TREND_SHORT_WINDOW, 3.0, TREND_LONG_WINDOW, np.inf)
TREND_SMOOTHING = 1e-4
MIN_ITEM_TIMESTAMP = -(2**60)  # an earlier `visible_at` means that the item has no timestamp

_HISTORY_STATISTICS = {
    HistoryColumn.FAST_DECAY_COUNT: CandidateStatistic.FAST_DECAY_COUNT,
    HistoryColumn.SLOW_DECAY_COUNT: CandidateStatistic.SLOW_DECAY_COUNT,
    HistoryColumn.OCCASION_DECAY_COUNT: CandidateStatistic.OCCASION_DECAY_COUNT,
    HistoryColumn.RECENCY: CandidateStatistic.RECENCY,
    HistoryColumn.MEAN_GAP: CandidateStatistic.MEAN_GAP,
}

_FeatureColumn = tuple[CandidateFeature, np.ndarray]  # the values are [pairs]


@dataclass
class CandidateGenerator:
    """The fitted state of candidate generation."""

    domain: LabelDomain
    sources: list[CandidateSource]
    class_scorer: ClassScorer | None = None  # None for a ranking


@dataclass
class _SourceView:
    """One source, as it is visible to a batch of rows."""

    source: CandidateSource
    log: InteractionLog
    owners: np.ndarray  # [rows]
    visible_counts: np.ndarray  # [rows]
    history: InteractionHistory
    is_primary: bool  # the first label source or the first event source; these also supply the global statistics
    cooccurrence: tuple[np.ndarray, np.ndarray] | None = None  # keys and scores


class CandidateBatches:
    """Iterates over the candidate pairs of `query_rows`, BATCH_ROWS rows at a time."""

    def __init__(
        self,
        generator: CandidateGenerator,
        reader: InteractionLogReader,
        extractor: FeatureExtractor,
        query_rows: QueryRows,
        class_scores: ClassScores | None = None,
        visible_label_count: np.ndarray | None = None,
        cooccurrence_stride: int = 1,
    ) -> None:
        """Training rows pass their out-of-fold `class_scores`, and a `visible_label_count` with simulated delay."""
        self.generator = generator
        self.context = reader.context
        self.query_rows = query_rows
        self._cooccurrence_stride = cooccurrence_stride
        self._time_unit = extractor.profile.time_unit
        with self.context.graph.workspace.time_stage("candidates"):
            self.vocabulary = reader.vocabulary
            self._logs = reader.read_sources(generator.sources, query_rows)
        self._delayed_rows = query_rows
        if visible_label_count is not None:
            self._delayed_rows = replace(query_rows, visible_label_count=visible_label_count)
        self._available_counts = self.vocabulary.count_available(query_rows)
        if class_scores is None and generator.class_scorer:
            class_scores = generator.class_scorer.transform(self.context, extractor, query_rows)
        self.class_scores = class_scores

    def __iter__(self) -> Iterator[CandidatePairs]:
        return map(self._build_batch, self._batch_starts)

    def map_batches(self, function: Callable[[CandidatePairs], Result]) -> list[Result]:
        """Return `[function(pairs) for pairs in self]`, computed in parallel."""
        return map_parallel(lambda start: function(self._build_batch(start)), self._batch_starts)

    @property
    def _batch_starts(self) -> range:
        return range(0, len(self.query_rows), BATCH_ROWS)

    def _build_batch(self, start: int) -> CandidatePairs:
        workspace = self.context.graph.workspace
        workspace.check_cancelled()
        with workspace.time_stage("candidates"):
            return self._build_pairs(slice(start, start + BATCH_ROWS))

    def select_popular(self, batch: slice, k: int, log: InteractionLog | None = None) -> np.ndarray:
        """Up to `k` (row, candidate) keys for each row: by recent popularity, then any other available candidates."""
        log = log or self._logs[0][0]
        available_counts = self._available_counts[batch]
        k = min(k, len(self.vocabulary))
        popular_keys = pack_keys(*log.select_popular(log.count_visible(self._delayed_rows[batch]), k))
        padding_keys = pack_keys(np.arange(len(available_counts))[:, None], np.arange(k)).ravel()
        padding_keys = padding_keys[find_sorted(np.sort(popular_keys), padding_keys) < 0]
        keys = np.concatenate([popular_keys, padding_keys])
        keys = keys[np.argsort(unpack_keys(keys)[0], kind="stable")]
        keys = self._drop_unavailable(batch, keys)
        return keys[rank_within_runs(unpack_keys(keys)[0]) < k]

    def _drop_unavailable(self, batch: slice, keys: np.ndarray) -> np.ndarray:
        rows, candidates = unpack_keys(keys)
        return keys[candidates < self._available_counts[batch][rows]]

    def _build_source_views(self, batch: slice) -> list[_SourceView]:
        rows = self._delayed_rows[batch]
        views: list[_SourceView] = []
        for source, (log, owners) in zip(self.generator.sources, self._logs, strict=True):
            is_first_of_type = all(view.source.is_events != source.is_events for view in views)
            is_primary = is_first_of_type and not source.shared_category
            max_length = PRIMARY_HISTORY_LENGTH if is_primary else SECONDARY_HISTORY_LENGTH
            visible_counts = log.count_visible(rows)
            history = log.compute_history(owners[batch], visible_counts, rows.reference_time, max_length)
            views.append(_SourceView(source, log, owners[batch], visible_counts, history, is_primary))
        if len(self.vocabulary):
            # One source only, events if there are any: labels would count the same interactions again, more coarsely.
            finest = [view for view in views if view.is_primary][-1]
            finest.cooccurrence = finest.log.compute_cooccurrence(
                finest.history, finest.visible_counts, self._cooccurrence_stride
            )
        return views

    def _select_items(self, batch: slice, views: list[_SourceView]) -> np.ndarray:
        selections = []
        for view in views:
            item_count = PRIMARY_HISTORY_ITEMS if view.is_primary else SECONDARY_HISTORY_ITEMS
            selections.append(view.history.keys[view.history.select_top(item_count)])
            if view.is_primary:
                selections.append(self.select_popular(batch, POPULAR_ITEMS, view.log))
            if view.cooccurrence:
                keys, scores = view.cooccurrence
                is_new = find_sorted(view.history.keys, keys) < 0
                top = select_top_k(unpack_keys(keys[is_new])[0], scores[is_new], COOCCURRING_ITEMS)
                selections.append(keys[is_new][top])
        return self._drop_unavailable(batch, sort_unique(np.concatenate(selections)))

    def _build_pairs(self, batch: slice) -> CandidatePairs:
        """Stored models refer to feature columns by index, so their order is part of the stored format."""
        reference_times = self.query_rows.reference_time[batch]
        views = self._build_source_views(batch)
        columns: list[_FeatureColumn] = []
        row_columns: list[_FeatureColumn] = []
        if self.generator.class_scorer and self.class_scores:
            keys, columns = _select_classes(self.generator.class_scorer, self.class_scores, batch, views)
            rows, candidates = unpack_keys(keys)
            for values in self.class_scores.numeric_features[batch][rows].T:
                row_columns.append((CandidateFeature(CandidateStatistic.ROW_FEATURE), values))
            row_columns.append((CandidateFeature(CandidateStatistic.CLASS_INDEX), candidates))
        else:
            keys = self._select_items(batch, views)
            rows, candidates = unpack_keys(keys)

        total_columns: list[_FeatureColumn] = []
        for view in views:
            owner_totals = view.log.count_by_owner(view.owners, view.visible_counts)[rows]
            total_columns.append((CandidateFeature(CandidateStatistic.OWNER_TOTAL, view.source), owner_totals))
            columns += _compute_owner_features(view, keys, owner_totals)
            if view.is_primary:
                columns += _compute_global_features(view, keys, reference_times)
        if self.vocabulary.visible_at is not None:
            visible_at = self.vocabulary.visible_at[candidates]
            ages = (reference_times[rows] - visible_at) / self._time_unit
            ages = np.where(visible_at > MIN_ITEM_TIMESTAMP, ages, np.nan)
            columns.append((CandidateFeature(CandidateStatistic.ITEM_AGE), ages))
        columns += [*reversed(total_columns), *row_columns]

        features = np.array([values for _, values in columns], np.float32).T
        specs = [spec for spec, _ in columns]
        return CandidatePairs(batch.start, len(reference_times), rows, candidates, features, specs)


def _select_classes(
    scorer: ClassScorer, class_scores: ClassScores, batch: slice, views: list[_SourceView]
) -> tuple[np.ndarray, list[_FeatureColumn]]:
    """Return the (row, class) keys of each row's top classes, and their features from `scorer`."""
    row_count = len(class_scores.numeric_features[batch])
    component_scores = scorer.decode_components(class_scores, batch)
    scores = np.tile(scorer.class_priors, (row_count, 1)) + sum(component_scores)  # [rows, classes]

    shortlist_scores = scores.copy()
    for view in views:
        rows, classes = unpack_keys(view.history.keys)
        weights = view.history.weights
        shortlist_scores[rows, classes] += CLASS_HISTORY_WEIGHT * weights / (np.bincount(rows, weights)[rows] + 1)
    shortlists = np.sort(np.argsort(-shortlist_scores, 1, kind="stable")[:, :MAX_CLASS_CANDIDATES], 1)
    keys = pack_keys(np.arange(row_count)[:, None], shortlists).ravel()

    rows, classes = unpack_keys(keys)
    margins = scores - scores.max(1, keepdims=True, initial=-np.inf)
    columns = [
        (CandidateFeature(CandidateStatistic.CLASS_SCORE), scores[rows, classes]),
        (CandidateFeature(CandidateStatistic.CLASS_MARGIN), margins[rows, classes]),
    ]
    for index, component in enumerate(component_scores):
        spec = CandidateFeature(CandidateStatistic.COMPONENT_SCORE, component_index=index)
        columns.append((spec, component[rows, classes] + scorer.class_priors[classes]))
    return keys, columns


def _compute_owner_features(view: _SourceView, keys: np.ndarray, owner_totals: np.ndarray) -> Iterator[_FeatureColumn]:
    rows, candidates = unpack_keys(keys)
    counts = view.log.count_by_pair(view.owners[rows], candidates, view.visible_counts[rows])
    yield CandidateFeature(CandidateStatistic.COUNT, view.source), counts
    shares = np.where(owner_totals > 0, counts / (owner_totals + 1), np.nan)
    yield CandidateFeature(CandidateStatistic.SHARE, view.source), shares
    history_values = view.history.look_up(keys)
    for column, statistic in _HISTORY_STATISTICS.items():
        if view.is_primary or column is HistoryColumn.OCCASION_DECAY_COUNT:
            yield CandidateFeature(statistic, view.source), history_values[:, column]
    if view.cooccurrence:
        scored_keys, scores = view.cooccurrence
        values = np.append(scores, 0)[find_sorted(scored_keys, keys)]
        yield CandidateFeature(CandidateStatistic.COOCCURRENCE, view.source), values


def _compute_global_features(
    view: _SourceView, keys: np.ndarray, reference_times: np.ndarray
) -> Iterator[_FeatureColumn]:
    rows, candidates = unpack_keys(keys)
    visible_counts = view.visible_counts[rows]
    share_columns = view.log.compute_global_shares(candidates, visible_counts, SHARE_WINDOWS).T
    shares = dict(zip(SHARE_WINDOWS, share_columns, strict=True))
    for window, values in shares.items():
        yield CandidateFeature(CandidateStatistic.GLOBAL_SHARE, view.source, window), values
    trend = (shares[TREND_SHORT_WINDOW] + TREND_SMOOTHING) / (shares[TREND_LONG_WINDOW] + TREND_SMOOTHING)
    yield CandidateFeature(CandidateStatistic.GLOBAL_TREND, view.source), trend
    recency = view.log.compute_global_recency(candidates, visible_counts, reference_times[rows])
    yield CandidateFeature(CandidateStatistic.GLOBAL_RECENCY, view.source), recency
