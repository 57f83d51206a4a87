"""Compares duckrt with the best naive baseline, in words."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from duckrt.common.number_text import format_percentage, format_quantity
from duckrt.report.statistics import LOWER_IS_BETTER_METRICS, group_scores_by_fold

BASELINE_DESCRIPTIONS = {
    "own_past": "going by each row's own history",
    "constant": "giving every row the same answer",
    "last_window": "repeating the last period",
    "seasonal_naive": "repeating the same period of the last cycle",
}
# Smaller differences count as a tie. Errors and MAP have no fixed scale, so they are compared as ratios.
MIN_ABSOLUTE_GAIN = 0.01
MIN_RELATIVE_GAIN = 0.02
RELATIVE_METRICS = ("mae", "map")

# What duckrt's score means, and how the score is formatted.
_STATEMENTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "auroc": (
        "Given one row with the outcome and one without, duckrt ranked them correctly {} of the time",
        format_percentage,
    ),
    "concordance": ("Given two rows, duckrt picked the one whose event came first {} of the time", format_percentage),
    "accuracy": ("duckrt named the right class for {} of the rows", format_percentage),
    "mae": ("duckrt's predictions were off by {} on average", format_quantity),
    "map": ("duckrt's lists scored {} of a perfect list's mean average precision", format_percentage),
}


@dataclass(frozen=True)
class Verdict:
    outcome: str  # better, worse, tied or unknown
    headline: str
    explanation: str
    baseline: str | None = None  # the best naive method


@dataclass(frozen=True)
class _Comparison:
    """Both means are over the folds in which both methods have a score."""

    method: str
    score: float
    baseline_score: float
    gain: float  # positive if duckrt is better
    won_count: int  # of the anchors
    anchor_count: int
    row_count: int


def _compare_with_baseline(scores: pa.Table, metric: str, method: str) -> _Comparison | None:
    folds = [
        fold
        for fold in group_scores_by_fold(scores, metric)
        if fold["scores"].get("duckrt") is not None and fold["scores"].get(method) is not None
    ]
    if not folds:
        return None
    values = np.array([[fold["scores"][name] for name in ("duckrt", method)] for fold in folds])  # [folds, 2]
    row_counts = np.array([fold["rows"] for fold in folds])
    score, baseline_score = np.average(values, 0, row_counts).tolist()
    sign = -1 if metric in LOWER_IS_BETTER_METRICS else 1
    gain = sign * (score - baseline_score)
    if metric in RELATIVE_METRICS and gain:
        gain /= max(score, baseline_score)
    anchor_indices = np.unique([str(fold["anchor"]) for fold in folds], return_inverse=True)[1]
    anchor_gains = np.bincount(anchor_indices, sign * (values[:, 0] - values[:, 1]) * row_counts)
    won_count = int((anchor_gains > 0).sum())
    return _Comparison(method, score, baseline_score, gain, won_count, len(anchor_gains), int(row_counts.sum()))


def build_verdict(scores: pa.Table, predicts_time: bool) -> Verdict:
    """`scores` is a result of rt_evaluate or rt_monitor, with at least one row. Its first metric decides."""
    metric = scores["metric"][0].as_py()
    comparisons = list(
        filter(None, (_compare_with_baseline(scores, metric, method) for method in BASELINE_DESCRIPTIONS))
    )
    if not comparisons:
        explanation = "The tested rows had too few outcomes of each kind, or no history for a simple rule."
        return Verdict("unknown", "duckrt could not be compared with a simple rule.", explanation)
    best = min(comparisons, key=lambda comparison: comparison.gain)
    if abs(best.gain) < (MIN_RELATIVE_GAIN if metric in RELATIVE_METRICS else MIN_ABSOLUTE_GAIN):
        outcome = "tied"
    else:
        outcome = "better" if best.gain > 0 else "worse"
    relation = "about as well as" if outcome == "tied" else f"{outcome} than"
    statement, format_score = _STATEMENTS[metric]
    unit = " days" if predicts_time else ""
    explanation = (
        f"{statement.format(format_score(best.score) + unit)}, against {format_score(best.baseline_score)}{unit} for "
        f"{BASELINE_DESCRIPTIONS[best.method]}. That covers {best.row_count:,} predictions whose outcomes are known"
    )
    if best.anchor_count > 1:
        explanation += f", and duckrt was ahead on {best.won_count} of {best.anchor_count} dates"
    return Verdict(outcome, f"duckrt did {relation} the best simple rule.", f"{explanation}.", best.method)
