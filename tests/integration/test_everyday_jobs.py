"""Each example in sql/jobs, on a generated database with its schema, against labels from plain SQL."""

import pytest

from benchmarks.datasets.example_queries import EXAMPLE_QUERIES, SQL, check_example_query, create_generated_database


def test_example_list_covers_every_sql_file():
    assert {path.stem for path in (SQL / "jobs").glob("*.sql")} == {job.name for job in EXAMPLE_QUERIES}


@pytest.mark.parametrize("job", EXAMPLE_QUERIES, ids=lambda job: job.name)
@pytest.mark.slow
def test_example_labels_and_query_rows_match_plain_sql(con, job):
    create_generated_database(con, job)
    counts = check_example_query(con, job)
    assert counts["labels"] > 50 and counts["answers"] > 3
    assert (counts["wrong labels"], counts["wrong answers"]) == (0, 0)
