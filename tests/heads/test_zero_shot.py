"""Predictions with no labels."""

import duckdb
import pytest

from duckrt.heads.sentiment import get_polarity

REVIEWS = ["My kids adore this toy", "Does exactly what I needed", "Terrible, broke at once", "Not good at all"]
TICKETS = ["I was charged twice on my card", "My parcel never arrived", "I cannot sign in to my account"]


def predict_without_labels(db, texts, target_name, target_type, result_column="prediction"):
    columns = f"generate_subscripts($1, 1) AS id, unnest($1) AS body, NULL::{target_type} AS {target_name}"
    db.execute(f"CREATE TABLE notes AS SELECT {columns}", [texts])
    sql = f"SELECT {result_column} FROM rt_predict('notes', '{target_name}', head := 'none') ORDER BY id"
    return [value for (value,) in db.execute(sql).fetchall()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target_name", "target_type", "expected"),
    [
        ("sentiment", "BOOLEAN", [True, True, False, False]),
        ("isUnhappy", "BOOLEAN", [False, False, True, True]),
        ("mood", "ENUM('negative', 'neutral', 'positive')", ["positive", "positive", "negative", "negative"]),
    ],
)
def test_zero_shot_classifies_sentiment(db, target_name, target_type, expected):
    assert predict_without_labels(db, REVIEWS, target_name, target_type) == expected


@pytest.mark.slow
def test_zero_shot_classifies_by_enum_values(db):
    topics = predict_without_labels(db, TICKETS, "topic", "ENUM('login', 'delivery', 'payment')")
    assert topics == ["payment", "delivery", "login"]


@pytest.mark.slow
def test_zero_shot_scores_by_target_name_and_gives_null_text_one_half(db):
    payment, *others, null_text = predict_without_labels(
        db, [*TICKETS, None], "is_about_payment", "BOOLEAN", "probability"
    )
    assert payment > max(others)
    assert null_text == 0.5


@pytest.mark.parametrize(
    ("phrase", "expected"),
    [
        ("very negative", -2),
        ("not satisfied", -1),
        ("positive review", 1),
        ("neutral", 0),
        ("false positive", None),
        ("review", None),
    ],
)
def test_get_polarity_accepts_only_pure_sentiment_phrases(phrase, expected):
    assert get_polarity(phrase) == expected


@pytest.mark.parametrize(
    ("target_type", "head", "message"),
    [
        ("BOOLEAN", "auto", "head := 'none'"),
        ("DOUBLE", "auto", "head := 'none'"),
        ("VARCHAR", "none", "make it an ENUM"),
    ],
)
def test_missing_labels_error_names_the_fix(db, target_type, head, message):
    db.execute(f"CREATE TABLE notes AS SELECT 1 AS id, 'Great' AS body, NULL::{target_type} AS mood")
    with pytest.raises(duckdb.Error, match=message):
        db.execute(f"FROM rt_predict('notes', 'mood', head := '{head}')").fetchall()
