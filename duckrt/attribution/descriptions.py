"""Builds attributions for features and cells: their group, their description and their displayed value."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import numpy as np

from duckrt.attribution.explanation import Attribution, FeatureGroup
from duckrt.attribution.phrases import PhraseBuilder
from duckrt.attribution.preferences import (
    INDIRECT_PREFERENCE,
    OBSCURE_PREFERENCE,
    compute_feature_preferences,
    compute_value_preferences,
)
from duckrt.attribution.sentences import Phrase, ValueFormat
from duckrt.attribution.typical_values import format_typical_cell, get_feature_medians, get_typical_label
from duckrt.common.number_text import MIN_ROUNDED_TO_INTEGER
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.encoding.fitted_feature import FittedFeature
from duckrt.features.activity import list_components
from duckrt.features.calculator import FeatureCalculator
from duckrt.features.descriptions import describe_feature
from duckrt.features.specs import FeatureSource, FeatureSpec, Statistic, Transform, get_feature_source
from duckrt.graph.cells import gather_available_cells
from duckrt.graph.join_paths import JoinPath
from duckrt.graph.nodes import to_int_array
from duckrt.graph.query_rows import QueryRows
from duckrt.heads.scalar import ScalarEstimator
from duckrt.schema.model import Column, Table
from duckrt.schema.types import build_from_wire_sql
from duckrt.tasks.query import PredictionQuery, TaskType

# For these transforms of the row's own columns, the stored cell is displayed instead of the feature value.
CELL_TRANSFORMS = (Transform.VALUE, Transform.EQUALS, Transform.CATEGORY, Transform.WORDS)
BOOLEAN_TRANSFORMS = (Transform.EQUALS, Transform.FILLED)
CANDIDATE_NOUNS = {TaskType.MULTICLASS: "class", TaskType.RANKING: "item"}


def build_display_value_sql(column: Column) -> str:
    return f"{build_from_wire_sql(f'r.{column.field}', column.type)}::VARCHAR"


def format_numbers(numbers: np.ndarray) -> np.ndarray:
    """Four significant digits, or all integer digits if there are more. NaN becomes None."""
    numbers = numbers.astype(np.float64)
    is_small = np.abs(numbers) < MIN_ROUNDED_TO_INTEGER
    texts = np.where(is_small, np.char.mod("%.4g", numbers), np.char.mod("%.12g", np.round(numbers)))
    return np.where(np.isnan(numbers), np.array(None), texts)


def build_number_attribution(
    group: FeatureGroup,
    description: str,
    values: np.ndarray,
    effects: np.ndarray,
    typical: np.ndarray | float,
    phrase: Phrase | None = None,
    preference: float = 1.0,
) -> Attribution:
    """`values` and `effects` are [predictions]. `typical` is NaN where it is unknown."""
    return Attribution(
        group,
        description,
        lambda indices: format_numbers(values[indices]),
        effects,
        phrase or Phrase.from_description(description),
        format_numbers(np.asarray(typical)),
        preference * compute_value_preferences(values, typical),
    )


def _list_count_specs(spec: FeatureSpec) -> list[FeatureSpec]:
    """The counts in the window of `spec`, for each prefix of its path. The path's own count is last."""
    links = spec.path.child_links
    paths = [replace(spec.path, child_links=links[:length]) for length in range(1, len(links) + 1)]
    return [FeatureSpec(FeatureSource.EVENTS, path, Statistic.COUNT, spec.window) for path in paths]


def _is_displayed_as_cell(spec: FeatureSpec) -> bool:
    return (
        spec.source == FeatureSource.OWN
        and spec.expression is not None
        and spec.expression.transform in CELL_TRANSFORMS
    )


@dataclass
class DescriptionFormatter:
    query: PredictionQuery
    context: EncodingContext
    estimator: ScalarEstimator
    rows: QueryRows  # one for each prediction
    feature_medians: dict[FeatureSpec, float] = field(init=False)

    def __post_init__(self) -> None:
        self.feature_medians = get_feature_medians(self.estimator)
        extractor = self.extractor
        schema = self.context.graph.schema
        self._phrases = PhraseBuilder(self.query, schema, extractor.profile, extractor.target.is_binary)

    @property
    def extractor(self) -> FeatureExtractor:
        return self.estimator.extractor

    def get_label_group(self, subgroup: str) -> FeatureGroup:
        """A forecast's labels are aggregates, so their source is the first aggregated column.

        An entity's own numeric or binary outcomes repeat the features of that column, so they share its group.
        """
        if not self.query.forecast:
            return FeatureGroup(self.query.target_table.name, self.query.target_name, subgroup)
        if subgroup == "own" and self.query.task_type not in CANDIDATE_NOUNS:
            subgroup = ""
        aggregate = self.query.forecast.aggregates[0]
        time_column = (aggregate.tables[0], aggregate.tables[0].time_column)
        table, column = next(iter(aggregate.column_aliases.values()), time_column)
        return FeatureGroup(table.name, column.name if column else None, subgroup)

    def get_path_subgroup(self, path: JoinPath) -> str:
        """Separates the history of the row's own entity from that of other entities."""
        return "own" if len(path.parent_links) <= self.context.visibility.entity_depth else "others"

    def insert_target_name(self, description: str) -> str:
        """Replace the generic term for a label in `description` with this query's."""
        name = "outcome" if self.query.forecast else f"known {self.query.target_name} value"
        return description.replace("the value", "the known value").replace("known value", name)

    def describe_features(
        self, specs: list[FeatureSpec], features: np.ndarray, effects: np.ndarray
    ) -> Iterator[Attribution]:
        """`features` and `effects` are [predictions, specs].

        An aggregate over no events shows only that there were none, so its effect is moved to the event count. If the
        events' parents are absent too, as with the lines of no orders, it is moved to the parents' count.
        """
        specs, features, effects = self._split_activity_features(specs, features, effects)
        count_specs_by_spec = {
            spec: _list_count_specs(spec)
            for spec in specs
            if spec.source == FeatureSource.EVENTS and spec.planned_column is None
        }
        count_specs = list(dict.fromkeys(chain.from_iterable(count_specs_by_spec.values())))
        counts = self.extractor.compute_raw_features(self.context, self.rows, count_specs).numbers
        count_effects = np.zeros(counts.shape)
        for spec, values, spec_effects in zip(specs, features.T, effects.T, strict=True):
            remaining_effects = spec_effects
            indices = [count_specs.index(count_spec) for count_spec in count_specs_by_spec.get(spec, [])]
            for index in indices:
                is_empty = (counts[:, index] == 0) & (counts[:, indices[-1]] == 0)
                count_effects[:, index] += remaining_effects * is_empty
                remaining_effects = remaining_effects * ~is_empty
            yield self._describe_feature(spec, values, remaining_effects)
        yield from map(self._describe_feature, count_specs, counts.T, count_effects.T)

    def _split_activity_features(
        self, specs: list[FeatureSpec], features: np.ndarray, effects: np.ndarray
    ) -> tuple[list[FeatureSpec], np.ndarray, np.ndarray]:
        """Replace each feature of several tables by its components, which share its effect equally."""
        components = [list_components(spec) for spec in specs]
        split_specs = list(dict.fromkeys(chain.from_iterable(components)))
        added_specs = [spec for spec in split_specs if spec not in specs]
        added_features = self.extractor.compute_raw_features(self.context, self.rows, added_specs).numbers
        columns = [[*specs, *added_specs].index(spec) for spec in split_specs]
        shares = np.zeros((len(specs), len(split_specs)))
        for spec_shares, parts in zip(shares, components, strict=True):
            spec_shares[[split_specs.index(part) for part in parts]] = 1 / len(parts)
        return split_specs, np.hstack([features, added_features])[:, columns], effects @ shares

    def describe_label_cells(self, is_own: bool, means: np.ndarray, effects: np.ndarray) -> Attribution:
        """The label cells of the row's own entity, or of others. `means` is [predictions]."""
        labels = "its own latest known values" if is_own else "the known values of a few other rows"
        noun = CANDIDATE_NOUNS.get(self.query.task_type)
        description = self.insert_target_name(f"share of {labels} with this {noun}" if noun else f"mean of {labels}")
        group = self.get_label_group("own" if is_own else "others")
        target = self.extractor.target
        phrase = Phrase.from_description(description, ValueFormat.FRACTION if target.is_binary else ValueFormat.NUMBER)
        typical = get_typical_label(target)
        return build_number_attribution(group, description, means, effects, typical, phrase, OBSCURE_PREFERENCE)

    def describe_cells(
        self, table_index: int, column_index: int, is_own: bool, row_ids: np.ndarray, effects: np.ndarray
    ) -> Attribution:
        """The raw cells of one column. `row_ids`, [predictions], has the row whose cell had the largest effect."""
        table = self.context.graph.schema.tables[table_index]
        column = table.get_column_by_index(column_index)
        description = f"{table.name}.{column.name}{'' if is_own else ' of a related row'}"

        def fetch_values(indices: np.ndarray) -> np.ndarray:
            return self._fetch_cells(table, column, indices, row_ids[indices])

        return Attribution(
            FeatureGroup(table.name, column.name),
            description,
            fetch_values,
            effects,
            self._phrases.build_cell_phrase(table, column, is_own),
            format_typical_cell(self.extractor.profile, table, column),
            1.0 if is_own else INDIRECT_PREFERENCE,
        )

    def _describe_feature(self, spec: FeatureSpec, values: np.ndarray, effects: np.ndarray) -> Attribution:
        graph = self.context.graph
        table, column_name = get_feature_source(spec, graph.schema, graph.target_table)
        description = describe_feature(spec, graph.schema, graph.target_table, self.extractor.profile.time_unit)
        is_calendar = spec.source == FeatureSource.CALENDAR
        if is_calendar and spec.statistic != Statistic.LEAD_TIME:
            phrase = Phrase.from_description(description)
        else:
            phrase = self._phrases.build_feature_phrase(spec)
        group = FeatureGroup(table.name, column_name, "calendar" if is_calendar else "")
        if spec.source == FeatureSource.LABELS:
            group = self.get_label_group(self.get_path_subgroup(spec.path))
            description = self.insert_target_name(description)
        median = self.feature_medians.get(spec, np.nan)
        preferences = compute_feature_preferences(spec, values, median)
        if _is_displayed_as_cell(spec):
            description = f"{table.name}.{column_name}"
        if spec.expression and (spec.is_text or _is_displayed_as_cell(spec)):
            typical_value = format_typical_cell(self.extractor.profile, table, spec.expression.get_column(graph.schema))
        else:
            typical_value = self._format_feature_values(spec, np.array([median]))[0]
        fetch_values = partial(self._fetch_feature_values, spec, table, values)
        return Attribution(group, description, fetch_values, effects, phrase, typical_value, preferences)

    def _fetch_feature_values(
        self, spec: FeatureSpec, table: Table, values: np.ndarray, indices: np.ndarray
    ) -> np.ndarray:
        context = self.context
        calculator = FeatureCalculator(context.graph, self.extractor.profile, context.visibility, self.rows[indices])
        expression = spec.expression
        if expression and _is_displayed_as_cell(spec):
            row_ids = calculator.find_ancestors(spec.path.parent_links)
            return self._fetch_cells(table, table.get_column_by_index(expression.column), indices, row_ids)
        if spec.is_text:
            return calculator.compute_features([spec], to_int_array).texts[0].to_numpy()
        return self._format_feature_values(spec, values[indices])

    def _format_feature_values(self, spec: FeatureSpec, values: np.ndarray) -> np.ndarray:
        expression = spec.expression
        is_single_value = spec.statistic in (Statistic.LAST, Statistic.VALUE)
        if is_single_value and expression and expression.transform in BOOLEAN_TRANSFORMS:
            return np.where(np.isnan(values), np.array(None), np.where(values > 0, "true", "false"))
        return format_numbers(replace(self.extractor, features=[FittedFeature(spec)]).format_values(0, values))

    def _fetch_cells(self, table: Table, column: Column, indices: np.ndarray, row_ids: np.ndarray) -> np.ndarray:
        select = {"value": build_display_value_sql(column)}
        graph = self.context.graph
        cells = gather_available_cells(graph, table, row_ids, self.rows[indices], select, {"value": column})
        return cells["value"].to_numpy()
