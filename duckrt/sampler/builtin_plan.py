"""Plans the sampling steps: allocates a context's cell budget to the links and columns with the best features."""

from dataclasses import dataclass, field
from math import ceil, log2

from duckrt.graph.join_paths import JoinPath, JoinPaths
from duckrt.graph.nodes import Graph
from duckrt.graph.profile import ColumnKind, DatabaseProfile
from duckrt.graph.query_rows import VisibilityRules
from duckrt.sampler.builtin import LABEL_TABLE_INDEX, NO_LINK, NO_STEP, SamplingStep, StepMove
from duckrt.schema.model import Link, Table

# The fanouts and ancestor count below apply at this cell budget, and scale with it.
BASE_CELL_BUDGET = 48
LABEL_FANOUTS = (10, 4, 2)  # by the rank of the path
EVENT_FANOUTS = (6, 3, 2, 1)  # the last applies to all further ranks
RANDOM_LABEL_FANOUT = 4
MAX_ANCESTOR_STEPS = 4

# Columns for each row, at BASE_CELL_BUDGET.
QUERY_ROW_COLUMN_COUNT = 4
ENTITY_COLUMN_COUNT = 2
EVENT_COLUMN_COUNT = 2
DISTANT_COLUMN_COUNT = 1
EXTRA_COLUMNS_PER_DOUBLING = 2  # of the budget

LARGE_BUDGET_SCALE = 2
MAX_FANOUT = 256
MAX_DEPTH = 4  # in links from the entity
MAX_STEP_COUNT = 48
# Most rows have fewer neighbors than the fanout, so the planned cells may exceed the budget by this factor.
OVERSUBSCRIPTION_FACTOR = 1.25

NEIGHBORHOOD_TIER = 0
PEER_TIER = 1
RANDOM_TIER = 2


@dataclass
class FeatureImportances:
    """The score of the best feature for each join path and for each column."""

    by_path: dict[tuple[str, JoinPath], float] = field(default_factory=dict)  # by (feature source, path)
    by_column: dict[tuple[int, int], float] = field(default_factory=dict)  # by (table index, column index)


def plan_sampling_steps(
    graph: Graph,
    profile: DatabaseProfile,
    visibility: VisibilityRules,
    paths: JoinPaths,
    importances: FeatureImportances,
    cell_budget: int,
    label_factor: float = 1.0,
) -> list[SamplingStep]:
    """Return the steps in order of priority: the sampler truncates a context from the end.

    `label_factor` multiplies the fanout of the labels along a path. If it is 0, no labels are sampled.
    """
    planner = _StepPlanner(graph, profile, visibility, importances, cell_budget)
    planner.add_query_row_step()
    planner.add_ancestor_steps(paths.ancestor_paths)
    if label_factor:
        planner.add_label_steps(paths.label_paths, label_factor)
    first_event_step = len(planner.steps)
    planner.add_event_steps(paths.event_paths)
    planner.add_distant_steps(first_event_step)
    if label_factor:
        planner.add_random_label_step()
    return planner.steps


class _StepPlanner:
    def __init__(
        self,
        graph: Graph,
        profile: DatabaseProfile,
        visibility: VisibilityRules,
        importances: FeatureImportances,
        cell_budget: int,
    ) -> None:
        self.schema = graph.schema
        self.target_table = graph.target_table
        self.profile = profile
        self.visibility = visibility
        self.importances = importances
        self.cell_budget = cell_budget
        self.budget_scale = cell_budget / BASE_CELL_BUDGET
        self.steps: list[SamplingStep] = []
        self._max_row_counts: list[int] = []  # for each step
        self._depths: list[int] = []  # for each step
        self._ancestor_steps: dict[tuple[int, ...], int] = {}  # parent links -> step index

    def add_query_row_step(self) -> None:
        is_forecast = self.visibility.is_forecast
        column_count = ENTITY_COLUMN_COUNT if is_forecast else QUERY_ROW_COLUMN_COUNT
        columns = self._select_columns(self.target_table, column_count, include_text=not is_forecast)
        # In a forecast the row is a parent of the target cell, and needs one more cell to attend to its children.
        step = SamplingStep(StepMove.START, NO_STEP, NO_LINK, self.target_table.index, 1, columns, len(columns) + 1)
        self._ancestor_steps[()] = self._add_step(step)

    def add_ancestor_steps(self, ancestor_paths: list[JoinPath]) -> None:
        entity_depth = self.visibility.entity_depth
        for path in ancestor_paths[1:]:
            links = path.parent_links
            if len(links) > entity_depth + 1 or len(self.steps) > MAX_ANCESTOR_STEPS * max(self.budget_scale, 1):
                continue
            column_count = ENTITY_COLUMN_COUNT if len(links) <= entity_depth else DISTANT_COLUMN_COUNT
            self._ancestor_steps[links] = self._add_parent_step(
                self._ancestor_steps[links[:-1]], self.schema.links[links[-1]], column_count, extra_cell_count=1
            )

    def add_label_steps(self, label_paths: list[JoinPath], fanout_factor: float) -> None:
        direct_paths = [
            path
            for path in label_paths
            if path.parent_links in self._ancestor_steps and len(path.child_links) == (1 if path.parent_links else 0)
        ]
        for path, fanout in zip(self._rank_paths("labels", direct_paths), LABEL_FANOUTS, strict=False):
            is_own_history = not path.parent_links or (self.visibility.rows_are_labels and len(path.parent_links) == 1)
            step = SamplingStep(
                move=StepMove.LABELS,
                source_step=self._ancestor_steps[path.parent_links],
                link_index=path.child_links[0] if path.child_links else NO_LINK,
                table_index=LABEL_TABLE_INDEX,
                fanout=self._scale_fanout(fanout * fanout_factor),
                cells_per_row=1,
                tier=NEIGHBORHOOD_TIER if is_own_history else PEER_TIER,
            )
            self._add_step(step)

    def add_event_steps(self, event_paths: list[JoinPath]) -> None:
        direct_paths = [
            path for path in event_paths if path.parent_links in self._ancestor_steps and len(path.child_links) == 1
        ]
        for rank, path in enumerate(self._rank_paths("events", direct_paths)):
            if self._is_full():
                break
            fanout = self._scale_fanout(EVENT_FANOUTS[min(rank, len(EVENT_FANOUTS) - 1)])
            link = self.schema.links[path.child_links[0]]
            self._add_children_step(self._ancestor_steps[path.parent_links], link, fanout, EVENT_COLUMN_COUNT)

    def add_distant_steps(self, first_source_step: int) -> None:
        """Expand breadth first from step `first_source_step` and its successors, until the budget is used."""
        max_depth = MAX_DEPTH + self.visibility.entity_depth
        source_step = first_source_step
        while source_step < len(self.steps) and self._depths[source_step] < max_depth:
            self._expand_step(source_step)
            source_step += 1

    def add_random_label_step(self) -> None:
        fanout = self._scale_fanout(RANDOM_LABEL_FANOUT)
        self._add_step(
            SamplingStep(
                StepMove.RANDOM_LABELS, NO_STEP, NO_LINK, LABEL_TABLE_INDEX, fanout, cells_per_row=1, tier=RANDOM_TIER
            )
        )

    def _expand_step(self, source_step: int) -> None:
        step = self.steps[source_step]
        table = self.schema.tables[step.table_index]
        has_large_budget = self.budget_scale >= LARGE_BUDGET_SCALE
        for link in self.schema.get_links_from(table):
            leads_back = link.index == step.link_index or link.parent is self.target_table
            is_useful = bool(self.profile.tables[link.parent.index].columns) or has_large_budget
            if is_useful and not leads_back and not self._is_full():
                self._add_parent_step(source_step, link, DISTANT_COLUMN_COUNT)
        # A parent's other children are numerous and far from the query row, so only large contexts include them.
        if step.move != StepMove.CHILDREN and not has_large_budget:
            return
        for link in self.schema.get_links_to(table):
            reaches_labels = self.visibility.rows_are_labels and link.child is self.target_table
            if not reaches_labels and not self._is_full():
                self._add_children_step(source_step, link, ceil(self.budget_scale**0.5), DISTANT_COLUMN_COUNT)

    def _add_parent_step(self, source_step: int, link: Link, column_count: int, extra_cell_count: int = 0) -> int:
        columns = self._select_columns(link.parent, column_count)
        cell_count = len(columns) + extra_cell_count
        step = SamplingStep(StepMove.PARENT, source_step, link.index, link.parent.index, 1, columns, cell_count)
        return self._add_step(step)

    def _add_children_step(self, source_step: int, link: Link, fanout: int, column_count: int) -> None:
        columns = self._select_columns(link.child, column_count)
        # Each child has a cell for its time, so that even a junction row with no values propagates its parents'.
        cell_count = len(columns) + 1
        step = SamplingStep(StepMove.CHILDREN, source_step, link.index, link.child.index, fanout, columns, cell_count)
        self._add_step(step)

    def _add_step(self, step: SamplingStep) -> int:
        """Append `step`, and return its index."""
        is_root = step.source_step == NO_STEP
        self.steps.append(step)
        self._max_row_counts.append(step.fanout * (1 if is_root else self._max_row_counts[step.source_step]))
        self._depths.append(0 if is_root else self._depths[step.source_step] + 1)
        return len(self.steps) - 1

    def _is_full(self) -> bool:
        planned_cells = sum(
            step.cells_per_row * row_count for step, row_count in zip(self.steps, self._max_row_counts, strict=True)
        )
        return planned_cells >= OVERSUBSCRIPTION_FACTOR * self.cell_budget or len(self.steps) >= MAX_STEP_COUNT

    def _scale_fanout(self, base_fanout: float) -> int:
        return min(ceil(base_fanout * self.budget_scale), MAX_FANOUT)

    def _select_columns(self, table: Table, base_count: int, include_text: bool = False) -> tuple[int, ...]:
        """Return the indices of the most important columns of `table`."""
        profiles = self.profile.tables[table.index].columns
        indices = [index for index, column in profiles.items() if include_text or column.kind != ColumnKind.TEXT]
        indices.sort(key=lambda index: -self.importances.by_column.get((table.index, index), 0.0))
        doubling_count = int(log2(max(self.budget_scale, 1)))
        return tuple(indices[: base_count + EXTRA_COLUMNS_PER_DOUBLING * doubling_count])

    def _rank_paths(self, feature_source: str, paths: list[JoinPath]) -> list[JoinPath]:
        return sorted(paths, key=lambda path: -self.importances.by_path.get((feature_source, path), 0.0))
