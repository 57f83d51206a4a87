"""Counterfactual values, given with `assume`."""

import duckdb
import pytest

ANCHOR_ARGUMENT = "anchor := '2023-07-01'"
ASSUME_PREMIUM = "assume := {'Plan': 'premium'}"
BASIC_PERSON_SQL = "(SELECT min(id) FROM people WHERE plan = 'basic')"
VISITS_SQL = """
    CREATE TABLE visits (person_id INTEGER REFERENCES people (id), made_at DATE, paid DOUBLE);
    INSERT INTO visits SELECT id, DATE '2023-03-01' + id,
        CASE WHEN id >= 10 THEN id % 2 + 9 * (plan = 'premium')::INTEGER END
    FROM people;
    UPDATE visits SET made_at = '2023-08-01' WHERE paid IS NULL;
"""


@pytest.mark.parametrize(
    ("query", "key"),
    [
        (f"'people', 'sum(loans.fee)', horizon := '30 days', {ANCHOR_ARGUMENT}", "id"),
        ("'visits', 'paid', horizon := '1 day', exclude := ['loans']", "person_id"),
    ],
)
@pytest.mark.slow
def test_assume_equals_updating_row_after_fit(db, rows, query, key):
    db.execute(VISITS_SQL if "visits" in query else "SELECT 1")
    db.execute(f"CREATE TEMP TABLE m AS FROM rt_fit({query})")
    ((person,),) = rows(f"SELECT {BASIC_PERSON_SQL}")
    call = f"FROM rt_predict({query}, rows := '{key} = {person}', fitted := 'm'"
    actual = rows(f"{call})")
    assumed = rows(f"{call}, {ASSUME_PREMIUM})")
    db.execute(f"UPDATE people SET plan = 'premium' WHERE id = {person}")
    assert actual != assumed == rows(f"{call})")


@pytest.mark.slow
def test_assume_does_not_affect_training_rows(db, rows):
    db.execute("UPDATE people SET stage = NULL WHERE id < 10")
    call = f"SELECT DISTINCT prediction FROM rt_predict('people', 'stage', {ANCHOR_ARGUMENT}, assume := {{age: %d}})"
    assert rows(call % 15) == [("young",)]
    assert rows(call % 80) == [("old",)]


@pytest.mark.slow
def test_assume_changes_ranking_of_new_entity(db, rows):
    db.execute("INSERT INTO people (id, joined_at, plan) VALUES (999, '2023-06-30', 'basic')")
    query = f"'people', 'list(loans.fee)', horizon := '30 days', {ANCHOR_ARGUMENT}"
    call = f"SELECT score FROM rt_predict({query}, rows := 'id = 999'"
    assert rows(f"{call}) WHERE prediction = 9") < rows(f"{call}, {ASSUME_PREMIUM}) WHERE prediction = 9")


@pytest.mark.slow
def test_assume_applies_to_event_rows(db, rows):
    db.execute("CREATE TABLE bills AS SELECT id, lent_at, hash(id) % 9 AS items, 3.0 * items AS total FROM loans")
    call = "SELECT median FROM rt_predict('bills', 'total', rows := 'id = 1440', assume := {items: %d})"
    assert rows(call % 1)[0][0] + 9 < rows(call % 8)[0][0]


def test_assume_keeps_other_query_rows_unchanged_in_context(db, rows):
    db.execute("CREATE TABLE pupils AS SELECT id, id // 2 AS tutor, age, age + hash(id) % 5 AS score FROM people")
    call = (
        "SELECT source_key, value FROM rt_context('pupils', 'score', links := ['pupils.tutor -> pupils.id'], "
        "keys := ['pupils.id'], rows := 'id IN (4, 9)', assume := {age: 1234}) WHERE id = 9 AND source_column = 'age'"
    )
    ages = dict(rows(call))
    assert ages["9"] == "1234"
    assert [(ages["4"],)] == rows("SELECT age::VARCHAR FROM pupils WHERE id = 4")


def test_assume_default_skips_missing_column_and_reports_unseen_value(db, rows):
    db.execute("SET VARIABLE rt_assume = {stage: 'it''s new', color: 'red'}")
    assert rows(f"FROM rt_predict('people', 'age', {ANCHOR_ARGUMENT}, rows := 'id = 1', head := 'none')")
    assert "holds the assumed value 'it's new'" in " ".join(notice for (notice,) in rows("FROM rt_notices()"))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("rt_predict", "assume := 'premium'", "must be a STRUCT"),
        ("rt_predict", "assume := {plans: 'premium'}", "Did you mean 'plan'"),
        ("rt_predict", "assume := {plan: 'gold'}", "Give a value of that type"),
        ("rt_predict", "assume := {age: 30}", "which is the target"),
        ("rt_predict", "assume := {id: 3}", "which is a key"),
        ("rt_predict", "assume := {mentor_id: 3}", "which is a link"),
        ("rt_predict", "assume := {joined_at: '2020-01-01'}", "which is a time"),
        ("rt_predict", f"{ASSUME_PREMIUM}, exclude := ['people.plan']", "does not read"),
        ("rt_fit", ASSUME_PREMIUM, "`assume` has no effect"),
    ],
)
def test_assume_rejects_invalid_arguments(rows, function, arguments, message):
    with pytest.raises(duckdb.Error, match=message):
        rows(f"FROM {function}('people', 'age', {ANCHOR_ARGUMENT}, {arguments})")
