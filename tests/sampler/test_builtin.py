"""The SQL sampler against a reference implementation in Python, on random schemas."""

import pytest

from duckrt.sampler.builtin import (
    LABEL_TABLE_INDEX,
    NO_LINK,
    RANDOM_GROUP_COUNT,
    StepMove,
    is_ancestor_step,
    sample_contexts,
)
from tests.support.executions import run_inside_call
from tests.support.random_databases import ANCHOR, generate_database
from tests.support.workspace_snapshot import take_snapshot

pytestmark = pytest.mark.slow

CALLS = [
    f"'people', 'count(events.*)', '{ANCHOR}', horizon := '30 days'",
    f"'people', 'size', '{ANCHOR}'",
    "'events', 'size'",
    "'events', 'size', horizon := '20 days'",
]
RESERVED_CELL_COUNT = 16


def find_visible_rows(snapshot, query_index, step_index, source_row_id):
    """Return all the rows that a step can reach from one source row, before its fanout applies."""
    steps = snapshot.extractor.steps
    step = steps[step_index]
    rows = snapshot.rows[step.table_index]
    cutoff_time = int(snapshot.query_rows.cutoff_time[query_index])
    link_field = "row" if step.link_index == NO_LINK else f"p{step.link_index}"
    if step.move == StepMove.PARENT:
        source_row = snapshot.rows[steps[step.source_step].table_index][source_row_id]
        parents = [row for row in rows if row["id"] == source_row[link_field]]
        tolerance = snapshot.visibility.parent_time_tolerance
        if tolerance is not None and is_ancestor_step(steps, step_index):
            return [row for row in parents if row["created_at"] - tolerance <= cutoff_time]
        return [row for row in parents if row["visible_at"] <= cutoff_time]
    if step.move == StepMove.CHILDREN:
        return [row for row in rows if row[link_field] == source_row_id and row["visible_at"] <= cutoff_time]

    label_count = int(snapshot.query_rows.visible_label_count[query_index])
    labels = [row for row in snapshot.rows[LABEL_TABLE_INDEX] if row["id"] < label_count]
    if step.move == StepMove.LABELS:
        return [row for row in labels if row[link_field] == source_row_id]
    random_group = int(snapshot.query_rows.row_hash[query_index]) % RANDOM_GROUP_COUNT
    return [row for row in labels if row["random_group"] == random_group]


def sample_reference_context(snapshot, query_index, cell_budget):
    """Return (step index, row id) for each row of one context."""
    steps = snapshot.extractor.steps
    reached_ids = {0: {int(snapshot.query_rows.row_id[query_index])}}
    for step_index, step in enumerate(steps[1:], 1):
        reached_ids[step_index] = set()
        for source_row_id in reached_ids.get(step.source_step, [None]):
            rows = find_visible_rows(snapshot, query_index, step_index, source_row_id)
            reached_ids[step_index].update(sorted((row["id"] for row in rows), reverse=True)[: step.fanout])

    context = []
    visited = set()
    cell_count = 0
    for step_index, step in enumerate(steps):
        for row_id in sorted(reached_ids[step_index], reverse=True):
            if (step.table_index, row_id) in visited:
                continue
            visited.add((step.table_index, row_id))
            cell_count += step.cells_per_row
            if cell_count <= cell_budget:
                context.append((step_index, row_id))
    return context


@pytest.mark.parametrize("seed", range(8))
def test_sample_contexts_matches_reference(seed):
    max_cells = 64 if seed < len(CALLS) else 400
    cell_budget = max_cells - RESERVED_CELL_COUNT

    def run_sampler(execution):
        snapshot = take_snapshot(execution)
        steps = snapshot.extractor.steps
        sample = sample_contexts(snapshot.graph, snapshot.visibility, steps, cell_budget, snapshot.query_rows, seed=0)
        return snapshot, sample

    con = generate_database(40 + seed, events=700).connect()
    snapshot, sample = run_inside_call(con, f"{CALLS[seed % len(CALLS)]}, cells := {max_cells}", run_sampler)
    moves = {step.move for step in snapshot.extractor.steps}
    label_moves = set() if snapshot.extractor.history else {StepMove.LABELS, StepMove.RANDOM_LABELS}
    assert moves >= {StepMove.PARENT, StepMove.CHILDREN, *label_moves}
    for query_index in range(0, len(snapshot.query_rows), 3):
        in_context = sample.query_index == query_index
        actual = list(zip(sample.step_index[in_context].tolist(), sample.row_id[in_context].tolist(), strict=True))
        assert actual == sample_reference_context(snapshot, query_index, cell_budget)
