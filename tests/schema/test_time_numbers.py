import pytest

DAYS = "SELECT strftime(DATE '2023-01-01' + range::INTEGER, '%Y%m%d')::INTEGER AS taken FROM range(300)"


@pytest.mark.parametrize(
    ("rows_sql", "is_time"),
    [
        (DAYS, True),
        (f"{DAYS} UNION ALL SELECT -1", True),
        (f"{DAYS} UNION ALL SELECT 20231345", False),
        ("SELECT 100 * range AS taken FROM range(2001)", False),
    ],
)
def test_unnamed_number_is_a_time_only_if_every_value_is(con, rows_sql, is_time):
    con.execute(f"CREATE TABLE readings AS {rows_sql}")
    (row,) = con.execute("FROM rt_schema()").fetchall()
    assert ("number" not in row) == is_time
