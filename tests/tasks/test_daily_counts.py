"""A table's cached daily counts, against those of its rows up to the cutoff time."""

import numpy as np

from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.graph.nodes import get_node_table_name
from duckrt.pipeline.database import prepare_database
from duckrt.tasks.daily_counts import count_times, fetch_table_counts
from tests.support.executions import run_inside_call
from tests.support.random_databases import generate_database


def test_table_counts_omit_rows_after_the_cutoff():
    def compare_counts(execution):
        graph = prepare_database(execution).graph
        table = graph.schema.get_table("events")
        size = table.get_column("size")
        sql = f"SELECT visible_at, coalesce(abs({size.field}), 0) AS size FROM {get_node_table_name(table)} ORDER BY id"
        times, sizes = graph.workspace.fetch_arrays(sql).values()
        assert (times % MICROS_PER_DAY != MICROS_PER_DAY - 1).any(), "Some cutoffs must split a day's rows."
        for cutoff_time in [times[0] - 1, *np.random.default_rng(0).choice(times, 20), times[-1]]:
            actual = fetch_table_counts(graph, table, cutoff_time, [size])
            expected = count_times(times[times <= cutoff_time])
            for name in ("first_time", "last_time", "row_count"):
                np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
            np.testing.assert_allclose(actual.totals.sum(), sizes[times <= cutoff_time].sum())

    database = generate_database(0)
    database.time_types["events"] = "TIMESTAMP"
    run_inside_call(database.connect(), "'people', 'count(events.*)', horizon := '30 days'", compare_counts)
