"""The work of schema inference is linear in the number of tables."""

import pytest

from tests.support.work_counts import count_produced_rows


@pytest.mark.slow
def test_tables_of_one_shape_are_not_read_for_each_pair(con):
    con.execute("CREATE TABLE customers AS SELECT range AS id FROM range(50)")
    row_counts = []
    for table_count in (2, 8):
        for index in range(table_count):
            con.execute(f"""CREATE OR REPLACE TABLE region{index} AS
                SELECT range % 50 AS customer_id, hash(range, {index}) % 999 / 7 AS amount, range % 3 / 2 AS weight
                FROM range(500)""")
        row_counts.append(count_produced_rows(con, "FROM rt_schema()"))
    assert row_counts[1] < 4.4 * row_counts[0]
