"""Being still open is evidence about a row's outcome."""

from datetime import datetime
from unittest import mock

import pytest

from duckrt.heads.factory import fit_estimator
from tests.support.sales_pipeline import create_connection

pytestmark = pytest.mark.slow


def create_claims(is_open_sql):
    """Approvals take up to 10 days and rejections up to 60, so most open claims will be rejected."""
    con = create_connection()
    con.execute(f"""
        CREATE TEMP TABLE history AS
        SELECT range AS id, TIMESTAMP '2024-01-01' - to_hours(range * 4) AS filed_at, uniform(id, 'size') AS size,
            uniform(id, 'approved') < 0.3 + 0.6 * size AS is_approved,
            filed_at + to_minutes((uniform(id, 'delay') * if(is_approved, 10, 60) * 1440)::BIGINT) AS decided_at
        FROM range(1500);
        CREATE TABLE claims AS SELECT id, filed_at, size, if({is_open_sql}, NULL, decided_at) AS decided_at,
            if({is_open_sql}, NULL, is_approved) AS is_approved FROM history h""")
    return con


@pytest.mark.parametrize("is_open_sql", ["h.decided_at > '2024-01-01'", "id < 400"], ids=["censored", "withheld"])
def test_mean_probability_of_open_rows_is_their_true_rate(is_open_sql):
    mean, true_rate = (
        create_claims(is_open_sql)
        .execute("""SELECT avg(probability), avg(is_approved::INTEGER)
            FROM rt_predict('claims', 'is_approved') JOIN history USING (id)""")
        .fetchone()
    )
    assert mean == pytest.approx(true_rate, abs=0.07)


def test_explanation_adds_up_to_the_updated_probability():
    con = create_claims("h.decided_at > '2024-01-01'")
    call = "'claims', 'is_approved', rows := 'is_approved IS NULL AND id % 20 = 0'"
    (max_error,) = con.execute(f"""
        SELECT max(abs(total - probability)) FROM rt_predict({call}) JOIN (
            SELECT id, any_value(baseline) + sum(effect) AS total FROM rt_explain({call}, top := 1000) GROUP BY id
        ) USING (id)""").fetchone()
    assert max_error < 0.01


def test_open_rows_of_any_age_share_one_fit():
    con = create_claims("id % 6 = 0")
    con.execute("UPDATE claims SET size = NULL WHERE decided_at IS NULL")
    with mock.patch("duckrt.pipeline.estimators.fit_estimator", wraps=fit_estimator) as fit:
        times = con.sql("SELECT DISTINCT as_of FROM rt_predict('claims', 'size', known_at := 'decided_at')").fetchall()
    assert fit.call_count == 1
    assert times == [(datetime(2024, 1, 1),)]
