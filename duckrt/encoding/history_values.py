"""The value vectors of the history cells: an entity's earlier windows and cycles, and those of its peers.

Every level is converted to the entity's own unit, standardized like a label, and then expressed relative to the
additive model's prediction, in units of the row's scale. So series of all sizes look alike to the transformer, which
multiplies its output by the same scale. Changing a constant requires a new checkpoint.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from duckrt.features.series.peer_index import MAX_LAG_COUNT, list_cycle_lengths
from duckrt.features.series.smoothing import EPSILON, divide, fill_missing
from duckrt.features.target import TargetDistribution
from duckrt.model.channels import HISTORY_VALUE_WIDTH, AdditiveScoreChannel, Role

MIN_LAG_COUNT = 28
MAX_CYCLES = 8
CYCLE_DECAY = 0.85
SMOOTH_POSITIONS_PER_CYCLE = 12
RECURRENCE_CYCLES = 3
# The first lag of each slot of the two sequence cells, and the end of the last.
SLOT_EDGES = np.array([0, 1, 2, 3, 4, 5, 7, 9, 13, 19, MIN_LAG_COUNT])
SLOTS_PER_CELL = 5
HALF_LIVES = (1, 3, 9, 27)  # windows
SHORT, MEDIUM = 1, 2  # indices into HALF_LIVES
PRIOR_WINDOWS = 0.01  # the weight of the additive model's prediction in a level
RATIO_SMOOTHING = 0.03
MAX_ENCODED_STEP = 16  # pretraining has almost no later ones

OWN_SCALE_WEIGHT = 0.75  # the rest is the additive model's spread
MIN_SCALE = 0.02
MAX_DEVIATION = 8  # in units of the scale
DEVIATION_FACTOR = 0.7
CHUNK_CELLS = 2**15  # rows × lags, so that the temporary arrays fit in a CPU's cache

RECENT_ROLES = (Role.HISTORY_LEVEL, Role.RECENT_WINDOWS, Role.EARLIER_WINDOWS)
CYCLE_ROLES = (Role.PREVIOUS_CYCLE, Role.SEASON)


@dataclass
class HistoryWindows:
    """Column j of a matrix is j windows before the origin, which is the latest window that the row may read."""

    own: np.ndarray  # [rows, lags] labels, or NaN
    peers: np.ndarray  # [rows, lags] as from PeerIndex, or NaN
    steps: np.ndarray  # [rows] the distance from the origin to the target window, at least 1
    window_length: float  # microseconds
    origin_times: np.ndarray | None = None  # [rows] the start of the origin, for display


@dataclass
class HistoryValues:
    roles: list[Role]  # [cells]
    values: np.ndarray  # [rows, cells, HISTORY_VALUE_WIDTH]
    is_present: np.ndarray  # [rows, cells]; a cycle has no cells until the history covers it
    log_scales: np.ndarray  # [rows]


def count_lags(window_length: float) -> int:
    """Return the number of past windows that the history cells read."""
    longest = max(list_cycle_lengths(window_length), default=0)
    return int(np.clip(MAX_CYCLES * longest, 2 * MIN_LAG_COUNT, MAX_LAG_COUNT))


def list_cycle_distances(cycle_length: float, step: np.ndarray | int, cycle_count: int) -> np.ndarray:
    """Return the distances in windows from the target window to its position in the latest visible cycles."""
    first_cycle = np.ceil((step - 0.5) / cycle_length + EPSILON)
    return np.round((first_cycle + np.arange(cycle_count)) * cycle_length).astype(np.int64)


def to_levels(labels: np.ndarray, target: TargetDistribution) -> np.ndarray:
    """Map `labels` [rows, lags] to non-negative levels. Zeros before the first positive level become NaN."""
    if target.is_binary:
        return labels
    levels = np.maximum(labels - _get_offset(target), 0)
    has_started = np.logical_or.accumulate(levels[:, ::-1] > 0, 1)[:, ::-1]
    return np.where(has_started | ~has_started[:, :1], levels, np.nan)


def estimate_labels(labels: np.ndarray, target: TargetDistribution) -> np.ndarray:
    """[rows]: a decayed mean of `labels` [rows, lags], or the typical label for a row with none."""
    levels = to_levels(labels, target)
    weights = _build_recent_kernels(labels.shape[1])[MEDIUM]
    offset = _get_offset(target)
    typical_level = target.positive_rate if target.is_binary else float(target.unstandardize(np.zeros(1))[0]) - offset
    prior_weight = 1.0 if target.is_binary else EPSILON
    totals = fill_missing(levels) @ weights + prior_weight * typical_level
    return offset + totals / (np.isfinite(levels) @ weights + prior_weight)


def build_history_values(
    windows: HistoryWindows, target: TargetDistribution, score_values: np.ndarray
) -> HistoryValues:
    """`score_values` [rows, VALUE_WIDTH] are those of the additive score cells."""
    row_count, lag_count = windows.own.shape
    cycle_lengths = list_cycle_lengths(windows.window_length)
    roles = [*RECENT_ROLES, *CYCLE_ROLES * len(cycle_lengths)]
    values = np.zeros((row_count, len(roles), HISTORY_VALUE_WIDTH), np.float32)
    history = HistoryValues(roles, values, np.ones(values.shape[:2], bool), np.zeros(row_count))
    chunk_size = max(CHUNK_CELLS // lag_count, 1)
    for step in np.unique(windows.steps).tolist():
        step_rows = np.flatnonzero(windows.steps == step)
        for rows in np.split(step_rows, range(chunk_size, len(step_rows), chunk_size)):
            encoder = _HistoryEncoder(windows.own[rows], windows.peers[rows], step, target, score_values[rows])
            cells = encoder.encode_recent_cells()
            for cycle_length in cycle_lengths:
                cycle_cells, is_covered = encoder.encode_cycle_cells(cycle_length)
                history.is_present[rows, len(cells) : len(cells) + len(cycle_cells)] = is_covered[:, None]
                cells += cycle_cells
            values[rows] = np.stack(cells).transpose(2, 0, 1)
            history.log_scales[rows] = np.log(encoder.scale)
    return history


def _get_offset(target: TargetDistribution) -> float:
    return min(target.minimum, 0.0)


def _compute_log_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """A bounded measure of the ratio of two errors: near its logarithm around 1, and 0 if either is unknown."""
    return 2 * fill_missing(divide(numerator - denominator, numerator + denominator - EPSILON))


@lru_cache(64)
def _build_recent_kernels(lag_count: int) -> np.ndarray:
    """[HALF_LIVES + slots, lags]: the weights of the decayed means, and then of the slots."""
    lags = np.arange(lag_count)
    slots = (SLOT_EDGES[:-1, None] <= lags) & (lags < SLOT_EDGES[1:, None])
    return np.vstack([0.5 ** (lags / np.array(HALF_LIVES)[:, None]), slots])


@lru_cache(256)
def _build_cycle_kernels(lag_count: int, cycle_length: float, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of the lags in each earlier cycle, and in the slots of the latest such cycle.

    The first is [4, cycles, lags]: the target's position, its neighborhood, the origin's position, and the whole cycle.
    """
    lags = np.arange(lag_count)
    cycle_count = min(MAX_CYCLES, int(lag_count / cycle_length) + 1)
    origins = list_cycle_distances(cycle_length, step, cycle_count)[:, None]
    targets = origins - step
    width = round(cycle_length)
    starts = np.maximum(targets - width // 2, 0)
    kernels = np.stack(
        [
            lags == targets,
            np.maximum(1 - np.abs(lags - targets) / max(cycle_length / SMOOTH_POSITIONS_PER_CYCLE, 2), 0),
            0.5 ** (np.abs(lags - origins) / HALF_LIVES[SHORT]) * (lags >= origins) * (lags < origins + width),
            (starts <= lags) & (lags < starts + width),
        ]
    )
    slots = [lags == targets[0] + 1, kernels[0, 0], lags == targets[0] - 1, kernels[2, 0], lags < width]
    return kernels, np.array(slots, np.float64)


class _HistoryEncoder:
    """Encodes rows with the same step. Matrices are [lags, rows], and a cell is [HISTORY_VALUE_WIDTH, rows]."""

    def __init__(
        self, labels: np.ndarray, peers: np.ndarray, step: int, target: TargetDistribution, score_values: np.ndarray
    ) -> None:
        self._step = step
        self._encoded_step = np.log(min(step, MAX_ENCODED_STEP)) / 2
        self._target = target
        self._offset = _get_offset(target)
        self._scores = score_values.T.astype(np.float64)
        padding = ((0, max(MIN_LAG_COUNT - labels.shape[1], 0)), (0, 0))
        levels = np.pad(to_levels(labels, target).T, padding, constant_values=np.nan).copy(order="C")
        peers = np.pad(peers.T, padding, constant_values=np.nan).copy(order="C")
        self._is_known = np.isfinite(levels).astype(np.float64)
        self._levels = fill_missing(levels)
        self._is_positive = (
            self._levels + self._offset > (0.5 if target.is_binary else target.minimum)
        ) * self._is_known
        self._has_peers = np.isfinite(peers).astype(np.float64)
        self._peers = fill_missing(peers)
        self._own_peers = np.where(self._has_peers, self._peers, 1) * self._is_known

        if target.is_binary:
            prediction = (self._scores[AdditiveScoreChannel.POSITIVE_RATE] + 1) / 2
            self._center = target.standardize(prediction)
        else:
            self._center = self._scores[AdditiveScoreChannel.MEDIAN]
            prediction = target.unstandardize(self._scores[AdditiveScoreChannel.SCORE])
        self._predicted_level = np.maximum(prediction - self._offset, 0)

        self._kernels = _build_recent_kernels(len(levels))
        decays = self._kernels[: len(HALF_LIVES)]
        recent = slice(MIN_LAG_COUNT)
        self._residuals = (self._standardize(self._levels[recent]) - self._center) * self._is_known[recent]
        self.scale = np.ones(len(labels)) if target.is_binary else self._compute_scale(decays[MEDIUM, recent])

        # These are [HALF_LIVES, rows]. A share is the entity's level in units of its peers' index.
        self._weights = decays @ self._is_known
        totals = decays @ self._levels + PRIOR_WINDOWS * self._predicted_level
        self._means = totals / (self._weights + PRIOR_WINDOWS)
        self._peer_means = divide(decays @ self._peers, decays @ self._has_peers, 1)
        self._shares = totals / (decays @ self._own_peers + PRIOR_WINDOWS * self._peer_means[MEDIUM])

    def encode_recent_cells(self) -> list[np.ndarray]:
        """Return the cells of RECENT_ROLES."""
        decays = self._kernels[SHORT : MEDIUM + 1]
        weights = self._weights[SHORT : MEDIUM + 1]
        latest_peers = self._peer_means[0]
        levels = [
            *self._means,
            *(self._shares[SHORT:] * latest_peers),
            *divide(decays @ np.sqrt(self._levels), weights) ** 2,  # near the median of a skewed series
            np.zeros(len(self.scale)),
        ]
        spread_channels = [AdditiveScoreChannel.P10, AdditiveScoreChannel.P90]
        if self._target.is_binary:
            additive_terms = self._scores[[AdditiveScoreChannel.SCORE, AdditiveScoreChannel.POSITIVE_RATE]]
        else:
            additive_terms = self._normalize(self._scores[spread_channels] - self._center)
        log_step = np.full(len(self.scale), self._encoded_step)
        level_cell = np.vstack(
            [
                self._encode_levels(np.stack(levels)),
                additive_terms,
                self._encode_states(decays),
                np.log1p(self._is_known.sum(0)) / 2 - 1,
                log_step,
            ]
        )

        slots = self._kernels[len(HALF_LIVES) :]
        recent_slots = slots[:, :MIN_LAG_COUNT]
        own = self._normalize(divide(recent_slots @ self._residuals, slots @ self._is_known, 0))
        channels = np.stack([own, self._encode_states(slots), self._encode_peers(slots)])  # [3, slots, rows]
        recent_cell, earlier_cell = (
            channels[:, start : start + SLOTS_PER_CELL].reshape(-1, len(self.scale)) for start in (0, SLOTS_PER_CELL)
        )
        return [
            level_cell,
            np.vstack([recent_cell, self._compare_with_peers()]),
            np.vstack([earlier_cell, np.log(self.scale) / 2]),
        ]

    def encode_cycle_cells(self, cycle_length: float) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the cells of CYCLE_ROLES, and whether each row or its peers have the target's position in a cycle."""
        kernels, slots = _build_cycle_kernels(len(self._levels), cycle_length, self._step)
        matrices = (self._levels, self._is_known, self._own_peers, self._peers, self._has_peers)
        # Each is [4, cycles, rows].
        own, own_counts, own_peers, peers, peer_counts = (
            (kernels.reshape(-1, kernels.shape[2]) @ matrix).reshape(*kernels.shape[:2], -1) for matrix in matrices
        )
        cycle_weights = CYCLE_DECAY ** np.arange(kernels.shape[1])

        def compute_index(totals: np.ndarray, counts: np.ndarray, kernel: int, reference_kernel: int) -> np.ndarray:
            """The ratio of the means under two kernels over all cycles, or 1 if it is unknown."""
            references = divide(totals[reference_kernel], counts[reference_kernel], 0)
            actual = cycle_weights @ (totals[kernel] * (references > 0))
            expected = cycle_weights @ (counts[kernel] * references)
            return divide(actual + RATIO_SMOOTHING * expected, (1 + RATIO_SMOOTHING) * expected, 1)

        position, neighborhood, origin, cycle = range(len(kernels))
        slot_means = divide(slots @ self._levels, slots @ self._is_known)
        own_mean = fill_missing(slot_means[-1], self._means[MEDIUM])
        peer_mean = self._shares[MEDIUM] * divide(slots[-1] @ self._peers, slots[-1] @ self._has_peers, 1)
        by_peers = peer_mean * compute_index(peers, peer_counts, position, cycle)
        forecasts = [
            by_peers,
            by_peers * compute_index(own, own_peers, position, cycle),
            peer_mean * compute_index(peers, peer_counts, neighborhood, cycle),
            self._shares[SHORT] * self._peer_means[SHORT] * compute_index(peers, peer_counts, position, origin),
            peer_mean,
            own_mean * compute_index(own, own_counts, position, cycle),
            own_mean * compute_index(own, own_counts, neighborhood, cycle),
            self._means[SHORT] * compute_index(own, own_counts, position, origin),
            own_mean,
        ]
        log_length = np.full(len(self.scale), np.log(cycle_length) / 2 - 1)
        season_cell = np.vstack(
            [
                self._encode_levels(np.stack(forecasts)),
                np.log1p(own_counts[position].sum(0)),
                np.log1p(peer_counts[position].sum(0)),
                _measure_recurrence(self._levels, self._is_known, cycle_length),
                _measure_recurrence(self._peers, self._has_peers, cycle_length),
                self._compare_with_peers(),
                np.full(len(self.scale), self._encoded_step),
                log_length,
            ]
        )
        cycle_cell = np.vstack(
            [self._encode_levels(slot_means), self._encode_states(slots), self._encode_peers(slots), log_length]
        )
        return [cycle_cell, season_cell], (own_counts[position] + peer_counts[position]).any(0)

    def _standardize(self, levels: np.ndarray) -> np.ndarray:
        return self._target.standardize(np.minimum(levels, 1) if self._target.is_binary else levels + self._offset)

    def _compute_scale(self, weights: np.ndarray) -> np.ndarray:
        """[rows]: the typical distance of the entity's labels from the additive model's prediction."""
        spread = (self._scores[AdditiveScoreChannel.P90] - self._scores[AdditiveScoreChannel.P10]) / 3
        own = (weights @ np.abs(self._residuals) + spread) / (weights @ self._is_known[:MIN_LAG_COUNT] + 1)
        return OWN_SCALE_WEIGHT * own + (1 - OWN_SCALE_WEIGHT) * spread + MIN_SCALE

    def _normalize(self, residuals: np.ndarray) -> np.ndarray:
        return DEVIATION_FACTOR * np.clip(residuals / self.scale, -MAX_DEVIATION, MAX_DEVIATION)

    def _encode_levels(self, levels: np.ndarray) -> np.ndarray:
        """An unknown level becomes 0, like one that agrees with the additive model."""
        return fill_missing(self._normalize(self._standardize(levels) - self._center))

    def _encode_states(self, kernels: np.ndarray) -> np.ndarray:
        """[kernels, rows]: 0 with no label, and else from 0.5 for only minimal labels to 1 for only larger ones."""
        return divide(kernels @ self._is_positive, kernels @ self._is_known, -1) / 2 + 0.5

    def _encode_peers(self, kernels: np.ndarray) -> np.ndarray:
        return self._encode_levels(self._shares[MEDIUM] * divide(kernels @ self._peers, kernels @ self._has_peers))

    def _compare_with_peers(self) -> np.ndarray:
        """[rows]: positive if the peers' index fits the entity's recent levels better than a constant does."""
        recent = slice(MIN_LAG_COUNT)
        weights = self._kernels[MEDIUM, recent]
        levels = self._levels[recent]
        constant_error = weights @ np.abs(levels - self._means[MEDIUM] * self._is_known[recent])
        peer_error = weights @ np.abs(levels - self._shares[MEDIUM] * self._own_peers[recent])
        return _compute_log_ratio(constant_error, peer_error)


def _measure_recurrence(values: np.ndarray, is_known: np.ndarray, cycle_length: float) -> np.ndarray:
    """[rows]: positive if `values` [lags, rows] differ less over a whole cycle than over half of one."""
    lag_count = max(round(RECURRENCE_CYCLES * cycle_length), MIN_LAG_COUNT)
    values = values[:lag_count]
    is_known = is_known[:lag_count]

    def compute_mean_change(distance: int) -> np.ndarray:
        has_pair = is_known[distance:] * is_known[:-distance]
        return divide((np.abs(values[distance:] - values[:-distance]) * has_pair).sum(0), has_pair.sum(0))

    return _compute_log_ratio(compute_mean_change(round(cycle_length / 2)), compute_mean_change(round(cycle_length)))
