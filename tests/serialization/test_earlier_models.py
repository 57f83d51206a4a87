"""Models that an earlier release stored still give the predictions that they gave then."""

import pandas as pd
import pytest

from tests.serialization.stored_models import FIXTURES, QUERIES, build_predictions_sql, connect

STORED_MODELS = [
    pytest.param(directory, name, id=f"{directory.name}-{name}")
    for directory in sorted(FIXTURES.glob("format-*"))
    for name in QUERIES
    if (directory / f"{name}.parquet").exists()
]


def test_fixtures_cover_every_query():
    assert {parameters.values[1] for parameters in STORED_MODELS} == set(QUERIES)


@pytest.mark.slow
@pytest.mark.parametrize(("directory", "name"), STORED_MODELS)
def test_stored_model_repeats_its_recorded_predictions(directory, name, monkeypatch):
    monkeypatch.chdir(directory)
    # The built-in weights are the same in every table that embeds them, so they are kept in one file.
    files = [f"{name}.parquet"] if name == "rtj" else [f"{name}.parquet", "weights.parquet"]
    with connect() as con:
        con.execute("CREATE TEMP TABLE model AS FROM read_parquet(?)", [files])
        expected = con.execute("FROM read_parquet(?)", [f"{name}-answers.parquet"]).df()
        actual = con.execute(build_predictions_sql(name)).df()
    assert expected["id"].nunique() == (7 if name == "survival" else 10)  # three of ten leases have ended
    # Columns that were added since come last.
    pd.testing.assert_frame_equal(actual.iloc[:, : expected.shape[1]], expected, atol=1e-4, rtol=1e-4)
