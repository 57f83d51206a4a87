"""Multiclass targets."""

import duckdb
import pytest

ANCHOR_ARGUMENT = "anchor := '2023-08-01'"


@pytest.mark.parametrize("label_type", ["VARCHAR", "ENUM('young', 'it''s \"middle\"', 'old')"])
@pytest.mark.slow
def test_multiclass_learns_classes_and_keeps_their_type(db, rows, label_type):
    expected = dict(rows("SELECT id, stage FROM people WHERE id % 5 = 0"))
    db.execute(
        f"CREATE TABLE staff AS SELECT id, age, (CASE WHEN id % 5 > 0 THEN stage END)::{label_type} stage FROM people"
    )
    predictions = rows(
        "SELECT id, prediction, probability, probabilities, typeof(prediction) FROM rt_predict('staff', 'stage')"
    )
    assert sum(expected[row[0]] == row[1] for row in predictions) >= 0.85 * len(expected)
    for _, prediction, probability, probabilities, actual_type in predictions:
        assert actual_type == label_type
        assert probabilities.keys() == set(expected.values())
        assert sum(probabilities.values()) == pytest.approx(1)
        assert probabilities[prediction] == probability == max(probabilities.values())


@pytest.mark.slow
def test_multiclass_predicts_foreign_key(db, rows):
    db.execute("""
        CREATE TABLE members (id INTEGER PRIMARY KEY, street VARCHAR, club_id UUID REFERENCES clubs (id));
        INSERT INTO members SELECT id, 'street' || id % 6, CASE WHEN id >= 12 THEN club_id END FROM people;
    """)
    assert rows("SELECT id, prediction FROM rt_predict('members', 'club_id') ORDER BY id") == rows(
        "SELECT id, club_id FROM people WHERE id < 12 ORDER BY id"
    )


@pytest.mark.slow
def test_multiclass_forecast_predicts_next_class(rows):
    call = "rt_predict('people', 'first(loans.book_id)', horizon := '30 days', rows := 'id < 12')"
    assert rows(f"SELECT id, prediction FROM {call} ORDER BY id") == [(i, i) for i in range(12)]


@pytest.mark.slow
def test_multiclass_reads_integer_codes_from_label_table(db, rows):
    db.execute("""
        CREATE TABLE tiers (person_id INTEGER REFERENCES people (id), rated_at DATE, tier TINYINT);
        INSERT INTO tiers SELECT id, DATE '2023-03-01' + 30 * m::INTEGER, CASE WHEN m < 3 THEN 1 + id % 4 % 3 END
        FROM people, range(4) _(m);
    """)
    call = "rt_predict('tiers', 'tier', horizon := '20 days', kind := 'multiclass')"
    assert rows(f"SELECT count(*), bool_and(prediction = 1 + person_id % 4 % 3) FROM {call}") == [(120, True)]


@pytest.mark.slow
def test_multiclass_probabilities_on_noise_match_class_frequencies(db, rows):
    db.execute("""
        CREATE TABLE draws AS SELECT i AS id, hash(i, 1) % 50 AS noise,
            CASE WHEN i >= 50 THEN ['a', 'a', 'a', 'b', 'c'][1 + (hash(i || 'x') % 5)::INTEGER] END AS color
        FROM range(700) _(i)
    """)
    ((minimum, maximum),) = rows(
        "SELECT min(p), max(p) FROM (SELECT probabilities['a'] p FROM rt_predict('draws', 'color', '2027-01-08'))"
    )
    assert 0.45 < minimum <= maximum < 0.75


def test_multiclass_with_one_class_is_certain_and_adds_notice(db, rows):
    db.execute("UPDATE people SET stage = CASE WHEN id > 0 THEN 'same' END")
    call = f"rt_predict('people', 'stage', {ANCHOR_ARGUMENT})"
    assert rows(f"SELECT prediction, probability, probabilities FROM {call}") == [("same", 1.0, {"same": 1.0})]
    assert "is a constant" in str(rows("FROM rt_notices()"))


@pytest.mark.slow
def test_multiclass_ignores_class_first_seen_after_anchor(db, rows):
    db.execute("UPDATE people SET stage = NULL WHERE id < 3")
    call = f"FROM rt_predict('people', 'stage', {ANCHOR_ARGUMENT}, head := 'none')"
    before = rows(call)
    db.execute(
        "INSERT INTO people (id, joined_at, age, stage) SELECT -i, '2023-08-02', i, 'new' FROM range(1, 50) _(i)"
    )
    assert len(before) == 3
    assert rows(call) == before


@pytest.mark.slow
def test_multiclass_accepts_at_most_1000_classes(db, rows):
    db.execute("""
        CREATE TABLE parts AS SELECT i AS id, 'bin' || i % 1000 AS bin,
            CASE WHEN i >= 5 THEN 'class' || i % 1000 END AS shelf FROM range(4000) _(i)
    """)
    call = "SELECT prediction, cardinality(probabilities) FROM rt_predict('parts', 'shelf', head := 'none') ORDER BY id"
    assert rows(call) == [(f"class{i}", 1000) for i in range(5)]
    db.execute("UPDATE parts SET shelf = 'one more' WHERE id = 9")
    with pytest.raises(duckdb.Error, match="1,001 classes, over the limit of 1,000"):
        rows(call)
