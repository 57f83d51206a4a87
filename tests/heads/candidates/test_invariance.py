"""Class probabilities and item ranks must not depend on future rows, row order or other query rows."""

import pytest

from tests.support.random_databases import ANCHOR, generate_database

ANCHOR_SQL = f"'{ANCHOR}'"
ROW_FILTER_ARGUMENT = "rows := 'made BETWEEN ''2023-09-26'' AND ''2023-09-30'''"
CALLS = {
    "next class": f"'people', 'first(events.sort)', {ANCHOR_SQL}, horizon := '60 days', rows := 'id < 20'",
    "class at an anchor": f"'people', 'sort', {ANCHOR_SQL}",
    # With no anchor, schema inference reads all rows, and takes the outliers' constant `size` for a placeholder.
    "key as created": f"'events', 'item', available_at := ['not people.size'], {ROW_FILTER_ARGUMENT}",
    "items": f"'people', 'list(events.item)', {ANCHOR_SQL}, horizon := '60 days', k := 5, rows := 'id < 20'",
    "plain values": f"'people', 'list(events.sort)', {ANCHOR_SQL}, horizon := '60 days', rows := 'id < 20'",
    "list in a label table": f"'events', '[sort]', {ANCHOR_SQL}, horizon := '10 days', {ROW_FILTER_ARGUMENT}",
}


def fetch_scores(con, arguments):
    """Keyed by (row id, class) or (row id, (rank, item))."""
    scores = {}
    for row in con.execute(f"FROM rt_predict({arguments})").df().to_dict("records"):
        row_scores = (
            row["probabilities"] if "probabilities" in row else {(row["rank"], row["prediction"]): row["score"]}
        )
        scores |= {(row["id"], candidate): score for candidate, score in row_scores.items()}
    return scores


@pytest.mark.usefixtures("brief_calibration")
@pytest.mark.parametrize(("seed", "call_name"), list(enumerate(CALLS, 40)))
@pytest.mark.slow
def test_scores_ignore_future_rows_and_row_order(seed, call_name):
    database = generate_database(seed, events=500)
    expected = fetch_scores(database.without_future().connect(), CALLS[call_name])
    assert len(set(expected.values())) > 3
    modified = database.with_future_outliers().connect(shuffle_seed=seed, threads=2)
    assert fetch_scores(modified, CALLS[call_name]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("call_name", ["items", "key as created"])
@pytest.mark.slow
def test_scores_ignore_other_query_rows(call_name):
    con = generate_database(50, events=500).connect()
    call = f"{CALLS[call_name]}, head := 'none'"
    all_scores = fetch_scores(con, call)
    subset_scores = fetch_scores(con, call.replace("rows := '", "rows := 'id % 3 = 0 AND "))
    assert 0 < len(subset_scores) < len(all_scores)
    assert subset_scores == pytest.approx({key: all_scores[key] for key in subset_scores}, abs=1e-4)


@pytest.mark.slow
def test_class_probabilities_ignore_own_label(db):
    call = "'people', 'stage', '2023-07-01', rows := 'id = 7'"
    expected = fetch_scores(db, call)
    db.execute("UPDATE people SET stage = 'unheard of' WHERE id = 7")
    assert fetch_scores(db, call) == expected
