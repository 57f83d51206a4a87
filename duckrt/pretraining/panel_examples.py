"""Labeled contexts from synthetic panels. They need no SQL, so they cost far less than mined ones."""

import numpy as np

from duckrt.common.cycles import YEAR
from duckrt.encoding.cell_values import build_feature_values, build_score_values
from duckrt.encoding.history_values import HistoryWindows, count_lags, to_levels
from duckrt.encoding.panel_contexts import build_naive_score_values, build_panel_cells, take_lags
from duckrt.features.selection import select_features
from duckrt.features.series.peer_index import PeerIndex
from duckrt.features.series.smoothing import compute_decayed_ratio, compute_prefix_sums
from duckrt.features.target import TargetDistribution
from duckrt.features.target_statistics import TargetStatistics
from duckrt.model.channels import AdditiveScoreChannel, Role
from duckrt.model.config import ModelConfig
from duckrt.model.examples import Examples
from duckrt.pretraining.synthetic.panels import SyntheticPanel, sample_panel
from duckrt.tasks.series_panel import SeriesPanel, SeriesRows

CONTEXTS_WITH_ADDITIVE_MODEL = 64
CONTEXTS_WITH_NAIVE_SCORE = 32
MIN_TRAIN_ROWS = 30
MAX_TRAIN_ROWS = 6000
FIRST_STEP_PROBABILITY = 0.45
STALE_MODEL_PROBABILITY = 0.25  # that the additive model is fitted for step 1, as with labels that stop early
ACTIVE_ONLY_PROBABILITY = 0.4  # that entities with no recent positive label are left out
ACTIVE_WINDOW_COUNT = 8
LATE_START_PROBABILITY = 0.3
ZERO_BEFORE_START_PROBABILITY = 0.6
FEATURE_HALF_LIVES = (0.1, 1.5, 4, 12, 100)
FEATURE_DECIMALS = 6  # a decayed mean can be too small for float32
PURSUIT_FEATURE_COUNT = 8
MAX_EXAMPLE_WEIGHT = 3
MIN_REGRESSION_WEIGHT = 0.6


def build_panel_examples(seed: list[int], config: ModelConfig) -> list[Examples]:
    """Return the examples of the panel of `seed`: one step with an additive model, and one with a naive score."""
    rng = np.random.default_rng(seed)
    sample = sample_panel(rng)
    panel = sample.panel
    if rng.random() < LATE_START_PROBABILITY:
        _delay_starts(sample, rng)
    past_labels = panel.values[np.isfinite(panel.values)]
    if len(past_labels) < MIN_TRAIN_ROWS or not np.ptp(past_labels):
        return []
    target = TargetDistribution.from_labels(past_labels, sample.is_binary)
    peers = PeerIndex.fit(to_levels(panel.values[:, ::-1][:, : count_lags(panel.window_length)], target), panel.groups)
    is_eligible = _select_population(panel, target, rng)

    def sample_step() -> int:
        return 1 if rng.random() < FIRST_STEP_PROBABILITY else int(rng.integers(panel.step_count)) + 1

    parts = [
        _build_examples(sample, peers, is_eligible, sample_step(), None, config, rng),
        _build_examples(sample, peers, is_eligible, int(rng.integers(panel.step_count)) + 1, target, config, rng),
    ]
    return [part for part in parts if part]


def _delay_starts(sample: SyntheticPanel, rng: np.random.Generator) -> None:
    """Erase the start of some series in place, as for an entity that was in business before it was recorded."""
    values = sample.panel.values
    entity_count, window_count = values.shape
    ages = window_count ** rng.random(entity_count)
    is_late = rng.random((entity_count, 1)) < rng.uniform(0.05, 0.5)
    is_erased = is_late & (np.arange(window_count, 0, -1) > ages[:, None])
    values[is_erased] = 0 if sample.is_total and rng.random() < ZERO_BEFORE_START_PROBABILITY else np.nan


def _select_population(panel: SeriesPanel, target: TargetDistribution, rng: np.random.Generator) -> np.ndarray:
    """[entities, windows + 1]: whether each entity is predicted from each origin."""
    counts = compute_prefix_sums(target.is_positive(panel.values))
    if target.is_binary or rng.random() > ACTIVE_ONLY_PROBABILITY:
        return np.ones(counts.shape, bool)
    return counts > np.pad(counts, ((0, 0), (ACTIVE_WINDOW_COUNT, 0)))[:, :-ACTIVE_WINDOW_COUNT]


def _build_examples(
    sample: SyntheticPanel,
    peers: PeerIndex,
    is_eligible: np.ndarray,
    step: int,
    naive_target: TargetDistribution | None,
    config: ModelConfig,
    rng: np.random.Generator,
) -> Examples | None:
    """With `naive_target`, the contexts have no additive model."""
    panel = sample.panel
    context_count = CONTEXTS_WITH_NAIVE_SCORE if naive_target else CONTEXTS_WITH_ADDITIVE_MODEL
    candidates = np.flatnonzero(np.isfinite(sample.future_values[:, step - 1]) & is_eligible[:, -1])
    entities = rng.permutation(candidates)[:context_count]
    if not len(entities):
        return None
    rows = panel.build_step_rows(entities, np.full(len(entities), step))
    own = take_lags(panel.values, entities, rows.origin, panel.window_length)
    peer_factors = peers.compute_factors(
        panel.groups[:, entities], np.zeros_like(entities), own.shape[1], panel.window_length
    )
    windows = HistoryWindows(own, peer_factors, np.full(len(entities), step), panel.window_length)
    feature_cells = []
    if target := naive_target:
        score_values = build_naive_score_values(windows, target)
    else:
        fitted_step = 1 if rng.random() < STALE_MODEL_PROBABILITY else step
        if not (fit := _fit_additive_model(panel, sample.is_binary, is_eligible, fitted_step, rows, rng)):
            return None
        target, statistics, features = fit
        score_values = build_score_values(statistics, features, target)
        for index in range(min(len(statistics.binned_means), config.feature_cells)):
            role = Role.LABEL_FEATURE if index in statistics.label_feature_indices else Role.FEATURE
            feature_cells.append((role, build_feature_values(statistics, features, index, target)))

    labels = sample.future_values[entities, step - 1]
    weights = np.ones(len(labels))
    if not target.is_binary:
        labels = target.standardize(labels)
        error_weights = target.compute_error_weights(score_values[:, AdditiveScoreChannel.SCORE].astype(np.float64))
        weights = np.clip(np.sqrt(error_weights), MIN_REGRESSION_WEIGHT, MAX_EXAMPLE_WEIGHT)
    cells = build_panel_cells(windows, target, config, score_values, feature_cells)
    return Examples(cells, labels.astype(np.float32), weights.astype(np.float32))


def _fit_additive_model(
    panel: SeriesPanel,
    is_binary: bool,
    is_eligible: np.ndarray,
    step: int,
    query_rows: SeriesRows,
    rng: np.random.Generator,
) -> tuple[TargetDistribution, TargetStatistics, np.ndarray] | None:
    """Imitate the relational model's fit for `step`. The last result holds the features of `query_rows`."""
    later_values = panel.values[:, step - 1 :]
    entities, origins = np.nonzero(np.isfinite(later_values) & is_eligible[:, : later_values.shape[1]])
    row_count = int(MAX_TRAIN_ROWS * (MIN_TRAIN_ROWS / MAX_TRAIN_ROWS) ** rng.random() ** 2.5)
    kept = rng.permutation(len(entities))[:row_count]
    train_rows = SeriesRows(entities[kept], origins[kept], origins[kept] + step - 1)
    labels = panel.values[train_rows.entity, train_rows.target]
    if len(labels) < MIN_TRAIN_ROWS or not np.ptp(labels):
        return None
    target = TargetDistribution.from_labels(labels, is_binary)
    (train_features, query_features), label_feature_count = _compute_features(panel, target, [train_rows, query_rows])
    selected, _ = select_features(
        train_features, target.standardize(labels), PURSUIT_FEATURE_COUNT, len(train_features.T)
    )
    if not selected:
        return None
    label_features = [index for index, feature in enumerate(selected) if feature < label_feature_count]
    statistics = TargetStatistics.fit(train_features[:, selected], labels, target, label_features)
    return target, statistics, query_features[:, selected]


def _compute_features(
    panel: SeriesPanel, target: TargetDistribution, row_sets: list[SeriesRows]
) -> tuple[list[np.ndarray], int]:
    """Return [rows, features] for each of `row_sets`, and how many leading features are standardized labels."""
    z_scores = target.standardize(panel.values)
    is_known = np.isfinite(z_scores)
    # Each is [entities, windows + 1], indexed by the origin.
    label_means = [compute_decayed_ratio(z_scores, is_known, half_life) for half_life in FEATURE_HALF_LIVES]
    for keys in panel.groups[:1]:
        is_peer = keys[:, None] == keys
        label_means.append(compute_decayed_ratio(is_peer @ np.nan_to_num(z_scores), is_peer @ (1.0 * is_known), 2))
    is_positive = target.is_positive(panel.values)
    others = [
        compute_decayed_ratio(is_positive, is_known, 3),
        compute_decayed_ratio(panel.values, is_known, 6),
        compute_prefix_sums(is_positive),
    ]
    matrices = []
    for rows in row_sets:
        columns = [panel.take_previous_cycle(z_scores, rows, max(YEAR, panel.window_length))]
        columns += [matrix[rows.entity, rows.origin] for matrix in (*label_means, *others)]
        if panel.window_count * panel.window_length > 2 * YEAR:
            columns.append(panel.times[rows.target] / YEAR % 1)
        matrices.append(np.column_stack(columns).round(FEATURE_DECIMALS).astype(np.float32))
    return matrices, 1 + len(label_means)
