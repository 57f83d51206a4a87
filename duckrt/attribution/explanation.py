"""The attributions of a batch of predictions, and the selection of the largest ones for output."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from duckrt.attribution.allocation import adjust_to_total
from duckrt.attribution.sentences import Phrase, build_reason
from duckrt.heads.predictions import Predictions

MAX_VALUE_CHARACTERS = 200
MIN_RELATIVE_EFFECT = 1e-9  # as a fraction of the score


@dataclass(frozen=True)
class FeatureGroup:
    """Attributions in one group are mostly redundant, so their effects are summed into one result row."""

    table: str
    column: str | None
    subgroup: str = ""


@dataclass
class Attribution:
    group: FeatureGroup
    description: str
    # Maps prediction indices to values as text. It is lazy, so that only the values in the result are fetched.
    fetch_values: Callable[[np.ndarray], np.ndarray]
    effects: np.ndarray  # [predictions]
    phrase: Phrase
    # These two are [predictions], or one value for all.
    typical_values: np.ndarray | str | None
    preferences: np.ndarray | float  # see the module `preferences`

    def take(self, indices: np.ndarray, effects: np.ndarray) -> "Attribution":
        """Return the attribution with the values of the predictions at `indices`, and with `effects`."""
        return replace(
            self,
            fetch_values=lambda rows: self.fetch_values(indices[rows]),
            effects=effects,
            typical_values=self.get_typical_values(indices),
            preferences=self.get_preferences()[indices],
        )

    def get_typical_values(self, indices: np.ndarray) -> np.ndarray:
        return np.broadcast_to(np.asarray(self.typical_values, object), self.effects.shape)[indices]

    def get_preferences(self) -> np.ndarray:
        return np.broadcast_to(self.preferences, self.effects.shape)


@dataclass
class Explanation:
    predictions: Predictions
    score: np.ndarray  # [predictions]: the quantity that is explained
    baseline: np.ndarray  # [predictions]
    attributions: list[Attribution]

    def select_top_attributions(self, top: int, directions: tuple[str, str]) -> Predictions:
        """Result rows for each prediction's `top` groups. `directions` describes a negative and a positive effect."""
        if not self.attributions:
            return {"query_index": np.zeros(0, np.int64)}
        group_effects, representatives = self._aggregate_groups()
        top_groups = np.argsort(-np.abs(group_effects), 1, kind="stable")[:, :top]
        rows = np.repeat(np.arange(len(group_effects)), top_groups.shape[1])
        groups = top_groups.ravel()
        has_effect = np.abs(group_effects[rows, groups]) > MIN_RELATIVE_EFFECT * np.abs(self.score[rows])
        rows = rows[has_effect]
        groups = groups[has_effect]
        effects = group_effects[rows, groups]
        row_directions = np.array(directions, object)[(effects > 0).astype(int)]
        return {
            **{name: values[rows] for name, values in self.predictions.items()},
            "baseline": self.baseline[rows],
            **self._build_description_columns(rows, representatives[rows, groups], row_directions),
            "effect": effects,
        }

    def _aggregate_groups(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's total effect and the index of its representative, both [predictions, groups]."""
        effects = np.column_stack([attribution.effects for attribution in self.attributions])
        effects = adjust_to_total(effects, self.score - self.baseline)
        members: dict[FeatureGroup, list[int]] = {}
        for index, attribution in enumerate(self.attributions):
            members.setdefault(attribution.group, []).append(index)
        totals = []
        representatives = []
        for indices in members.values():
            total = effects[:, indices].sum(1)
            totals.append(total)
            preferences = np.column_stack([self.attributions[index].get_preferences() for index in indices])
            representatives.append(np.array(indices)[(effects[:, indices] * total[:, None] * preferences).argmax(1)])
        return np.column_stack(totals), np.column_stack(representatives)

    def _build_description_columns(
        self, rows: np.ndarray, attribution_indices: np.ndarray, directions: np.ndarray
    ) -> Predictions:
        names = ("source_table", "source_column", "description", "value", "reason", "typical_value")
        columns = {name: np.full(len(rows), None, object) for name in names}
        for index in np.unique(attribution_indices):
            attribution = self.attributions[index]
            is_selected = attribution_indices == index
            values = attribution.fetch_values(rows[is_selected]).tolist()
            columns["source_table"][is_selected] = attribution.group.table
            columns["source_column"][is_selected] = attribution.group.column
            columns["description"][is_selected] = attribution.description
            columns["value"][is_selected] = [_truncate_value(value) for value in values]
            typical_values = attribution.get_typical_values(rows[is_selected]).tolist()
            columns["typical_value"][is_selected] = [_truncate_value(value) for value in typical_values]
            statements = list(zip(values, typical_values, directions[is_selected], strict=True))
            reasons = {statement: build_reason(attribution.phrase, *statement) for statement in set(statements)}
            columns["reason"][is_selected] = [reasons[statement] for statement in statements]
        return columns


def _truncate_value(text: str | None) -> str | None:
    if text is None or len(text) <= MAX_VALUE_CHARACTERS:
        return text
    return text[: MAX_VALUE_CHARACTERS - 1] + "…"
