"""Attributes the transformer's output to its cells, and those to features and to source columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from duckrt.attribution.additive import build_baseline_statistics, compute_additive_contributions
from duckrt.attribution.allocation import MIN_DENOMINATOR, distribute_effect
from duckrt.attribution.descriptions import DescriptionFormatter
from duckrt.attribution.explanation import Attribution
from duckrt.attribution.gradients import compute_cell_effects
from duckrt.attribution.history import attribute_history_cells, set_baseline_history
from duckrt.common.sorted_keys import find_run_starts, pack_keys, select_top_k
from duckrt.encoding.batch import ContextBatch
from duckrt.encoding.cell_values import build_feature_values, build_score_values
from duckrt.encoding.history_values import HistoryWindows
from duckrt.heads.backbone import Backbone
from duckrt.heads.scalar import ScalarEstimator
from duckrt.model.cells import Cells
from duckrt.model.channels import HISTORY_ROLES, LABEL_ROLES, VALUE_WIDTH, LabelChannel, Role
from duckrt.sampler.builtin import LABEL_TABLE_INDEX

FEATURE_ROLES = (Role.FEATURE, Role.LABEL_FEATURE)
LABEL_MEAN_DECIMALS = 4


@dataclass
class TracedContexts:
    """Contexts with the provenance of each cell. A raw cell holds a value of a sampled row or label."""

    estimator: ScalarEstimator
    cells: Cells
    prediction_index: np.ndarray  # [contexts]
    origin: np.ndarray  # [cells], as in ContextBatch
    table_index: np.ndarray  # [cells]: for a raw cell, its table's index or LABEL_TABLE_INDEX
    row_id: np.ndarray  # [cells]: -1 for the target and feature cells
    history: HistoryWindows | None = None

    @classmethod
    def from_batch(cls, estimator: ScalarEstimator, batch: ContextBatch) -> "TracedContexts":
        step_tables = np.array([step.table_index for step in estimator.extractor.steps])
        table_index = step_tables[batch.sample.step_index[batch.sample_index]]
        row_id = np.where(batch.sample_index >= 0, batch.sample.row_id[batch.sample_index], -1)
        return cls(
            estimator, batch.cells, np.arange(len(batch.cells)), batch.origin, table_index, row_id, batch.history
        )

    @cached_property
    def baseline(self) -> Cells:
        """The same cells, with every value set to its average and every text replaced by its column's name or by 0."""
        cells = self.cells
        values = self.estimator.encoder.build_baseline_values(cells, self._is_raw)
        is_score_cell = cells.role == Role.ADDITIVE_SCORE
        if is_score_cell.any():
            statistics = build_baseline_statistics(self.estimator.target_statistics)
            target = self.estimator.extractor.target
            zero_features = np.zeros((1, len(self.estimator.extractor.features)))
            score_values = build_score_values(statistics, zero_features, target)
            values[is_score_cell, :VALUE_WIDTH] = score_values
            if self.history:
                set_baseline_history(values, cells, self.origin, self.history, target, score_values)
            feature_cells = np.flatnonzero(np.isin(cells.role, FEATURE_ROLES))
            feature_indices = self.origin[feature_cells]
            for index in np.unique(feature_indices).tolist():
                feature_values = build_feature_values(statistics, zero_features, index, target)
                values[feature_cells[feature_indices == index], :VALUE_WIDTH] = feature_values
        texts = cells.names if cells.names.shape[1] else np.zeros((len(cells.names), cells.texts.shape[1]), np.float32)
        return replace(cells, value=values, text=cells.column, texts=texts)

    def attribute_states(
        self,
        backbone: Backbone,
        gradients: np.ndarray,
        totals: np.ndarray,
        features: np.ndarray,
        formatter: DescriptionFormatter,
    ) -> tuple[np.ndarray, list[Attribution]]:
        """Return the effects of `features`, [predictions, features], and the attributions of the raw cells.

        `gradients` is [contexts, d_model]. The effects in each context are adjusted to sum to its entry in `totals`.
        """
        contexts = self._context_index
        effects = compute_cell_effects(backbone, self.cells, self.baseline, gradients)
        residuals = totals - np.bincount(contexts, effects, len(self.cells))
        magnitudes = np.bincount(contexts, np.abs(effects), len(self.cells))
        effects += np.abs(effects) * (residuals / np.maximum(magnitudes, MIN_DENOMINATOR))[contexts]

        feature_effects = np.zeros(features.shape)
        is_feature = np.isin(self.cells.role, FEATURE_ROLES)
        feature_effects[self.prediction_index[contexts[is_feature]], self.origin[is_feature]] = effects[is_feature]
        is_score_cell = self.cells.role == Role.ADDITIVE_SCORE
        if is_score_cell.any():
            terms = compute_additive_contributions(self.estimator.target_statistics, features[self.prediction_index])
            feature_effects[self.prediction_index] += distribute_effect(effects[is_score_cell], terms)
        attributions = list(self._attribute_raw_cells(effects, formatter))
        if self.history:
            is_history = np.isin(self.cells.role, HISTORY_ROLES)
            history_effects = np.bincount(contexts, effects * is_history, len(self.cells))
            attributions.append(attribute_history_cells(self.history, history_effects, formatter))
        return feature_effects, attributions

    @cached_property
    def _context_index(self) -> np.ndarray:
        return self.cells.context[self.cells.row]

    @cached_property
    def _is_raw(self) -> np.ndarray:
        return (self.row_id >= 0) & ((self.origin >= 0) | np.isin(self.cells.role, LABEL_ROLES))

    def _attribute_raw_cells(self, effects: np.ndarray, formatter: DescriptionFormatter) -> Iterator[Attribution]:
        """One attribution for each (table, column, whether the cell belongs to the query row or an ancestor)."""
        raw_cells = np.flatnonzero(self._is_raw)
        if not len(raw_cells):
            return
        prediction_count = len(formatter.rows)
        predictions = self.prediction_index[self._context_index[raw_cells]]
        tables = self.table_index[raw_cells]
        columns = np.where(tables == LABEL_TABLE_INDEX, 0, self.origin[raw_cells])
        is_target_table = tables == formatter.query.target_table.index
        is_query_row = is_target_table & (self.row_id[raw_cells] == formatter.rows.row_id[predictions])
        is_own = is_query_row | np.isin(self.cells.role[raw_cells], (Role.ANCESTOR_VALUE, Role.OWN_LABEL))
        group_keys = pack_keys(tables, columns * 2 + is_own)
        order = np.argsort(group_keys, kind="stable")
        for members in np.split(order, find_run_starts(group_keys[order])[1:]):
            first = members[0]
            cells = raw_cells[members]
            rows = predictions[members]
            totals = np.bincount(rows, effects[cells], prediction_count)
            if tables[first] == LABEL_TABLE_INDEX:
                means = self._compute_label_means(cells, rows, prediction_count)
                yield formatter.describe_label_cells(bool(is_own[first]), means, totals)
            else:
                largest = select_top_k(rows, effects[cells] * np.sign(totals[rows]), 1)
                row_ids = np.full(prediction_count, -1)
                row_ids[rows[largest]] = self.row_id[cells[largest]]
                yield formatter.describe_cells(
                    int(tables[first]), int(columns[first]), bool(is_own[first]), row_ids, totals
                )

    def _compute_label_means(self, cells: np.ndarray, predictions: np.ndarray, prediction_count: int) -> np.ndarray:
        """[predictions]: the mean label in `cells`, or NaN."""
        labels = self.estimator.encoder.decode_label_cells(
            self.cells.value[cells, LabelChannel.VALUE].astype(np.float64)
        )
        sums = np.bincount(predictions, labels, prediction_count)
        with np.errstate(invalid="ignore"):
            means = sums / np.bincount(predictions, minlength=prediction_count)
        return np.round(means, LABEL_MEAN_DECIMALS) + 0.0  # the addition turns -0.0 into 0.0
