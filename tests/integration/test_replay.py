"""A prediction anchored at a date is the same from that date's tables as from later ones, with no argument given."""

import numpy as np
import pytest

from tests.support.sales_pipeline import create_snapshot

pytestmark = pytest.mark.slow

ANCHOR = "2024-01-01"
LATER_DATE = "2024-05-01"
TOLERANCE = 1e-9  # relative; the same cells are read, so only rounding may differ


def fetch_from_both(seed, sql):
    return [create_snapshot(date, seed, deal_count=1200).execute(sql).fetchall() for date in (ANCHOR, LATER_DATE)]


@pytest.mark.parametrize(
    ("seed", "target"),
    [
        (1, "'sum(deals.close_value)', among := 'count(deals.*) FILTER (deals.stage = ''open'') > 1'"),
        (2, "'count(calls.*) > 1', active := '30 days'"),
    ],
)
def test_forecast_is_the_same_from_a_later_snapshot(seed, target):
    sql = f"SELECT id, COLUMNS('^pr') FROM rt_predict('agents', {target}, anchor := '{ANCHOR}', horizon := '14 days')"
    early, late = (np.array(rows, float) for rows in fetch_from_both(seed, f"{sql} ORDER BY id"))
    assert len(early) > 5
    np.testing.assert_allclose(late, early, rtol=TOLERANCE)


@pytest.mark.parametrize("seed", [3, 4])
def test_forecast_labels_are_the_same_from_a_later_snapshot(seed):
    target = "count(deals.*) FILTER (deals.stage = ''won'') + sum(calls.minutes)"
    early, late = fetch_from_both(
        seed, f"FROM rt_labels('agents', '{target}', '{ANCHOR}', horizon := '14 days') ORDER BY ALL"
    )
    assert len(early) > 100
    assert early == late


@pytest.mark.parametrize(
    "arguments",
    [
        f"anchor := '{ANCHOR}', rows := 'created_at BETWEEN DATE ''{ANCHOR}'' - 7 AND ''{ANCHOR}'''",
        # With no anchor, a closed row is predicted as of its creation, and an open one as of the end of the data.
        f"rows := 'created_at > DATE ''{ANCHOR}'' - 25 AND closed_at < ''{ANCHOR}'''",
    ],
)
def test_fill_in_is_the_same_from_a_later_snapshot(arguments):
    sql = f"SELECT id, probability FROM rt_predict('deals', 'stage = ''won''', {arguments}) ORDER BY id"
    early, late = (np.array(rows) for rows in fetch_from_both(5, sql))
    assert len(early) > 5
    np.testing.assert_allclose(late, early, rtol=TOLERANCE)


def test_stored_model_keeps_the_inferred_availability():
    """Once every deal has closed, nothing in the data shows that the stage is written late."""
    call = f"'agents', 'sum(deals.close_value)', '{ANCHOR}', horizon := '30 days'"
    con = create_snapshot(ANCHOR, deal_count=1200)
    con.execute(f"CREATE TABLE history.model AS FROM rt_fit({call})")
    predict_sql = f"SELECT prediction FROM rt_predict({call}, fitted := 'history.model') ORDER BY id"
    expected = con.execute(predict_sql).fetchall()
    con.execute("""UPDATE deals SET closed_at = h.closed_at, stage = 'won', close_value = 1e6
        FROM history.deals h WHERE h.id = deals.id AND deals.closed_at IS NULL""")
    assert con.execute(predict_sql).fetchall() == expected
    with pytest.raises(Exception, match=r"deals\.quote was not available at closed_at"):
        con.execute(f"FROM rt_predict({call}, fitted := 'history.model', available_at := 'deals.quote -> closed_at')")
