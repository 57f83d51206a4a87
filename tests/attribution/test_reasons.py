"""The columns `reason` and `typical_value` of rt_explain."""

import numpy as np
import pytest

from duckrt.attribution.explanation import Attribution, Explanation, FeatureGroup
from duckrt.attribution.names import format_column_noun, format_row_noun, format_rows_noun
from duckrt.attribution.preferences import compute_feature_preferences
from duckrt.attribution.sentences import Phrase, ValueFormat, build_reason
from duckrt.common.number_text import format_percentage, format_quantity
from duckrt.features.specs import ColumnExpression, FeatureSource, FeatureSpec, Statistic, Transform
from duckrt.graph.join_paths import JoinPath
from duckrt.schema.model import Column, Table


@pytest.mark.parametrize(
    ("phrase", "value", "typical_value", "expected"),
    [
        (Phrase("No orders for ", "", ValueFormat.DAYS), "74.3", "12", "No orders for 74 days (12 is typical)"),
        (Phrase.from_subject("{total}"), "1450670", "2e-05", "{total} is 1,450,670 (0.00002 is typical)"),
        (Phrase.from_subject("Plan", ValueFormat.TEXT), "a\nb", "A b", "Plan is 'a b' (as is typical)"),
        (Phrase.from_subject("Share", ValueFormat.FRACTION), None, "0.25", "Share is unknown (25% is typical)"),
        (Phrase.from_subject("Price"), "$1,200.50", None, "Price is $1,200.50"),
    ],
)
def test_build_reason_states_value_typical_value_and_direction(phrase, value, typical_value, expected):
    assert build_reason(phrase, value, typical_value, "raises it") == f"{expected}, which raises it."


def test_number_formats_round_trip_without_exponent():
    random = np.random.default_rng(0)
    for number in (random.choice([-1, 1], 500) * 10 ** random.uniform(-8, 15, 500)).tolist():
        text = format_quantity(number)
        assert "e" not in text and float(text.replace(",", "")) == pytest.approx(number, rel=0.006)
    fractions = (0, 0.0004, 0.034, 0.5, 0.998, 1)
    assert list(map(format_percentage, fractions)) == ["0%", "0.04%", "3.4%", "50%", "99.8%", "100%"]


@pytest.mark.parametrize(
    ("name", "comment", "expected"),
    [
        ("PdM_errors", "", ("PdM_error", "PdM_errors")),
        ("DELIVERIES", "", ("DELIVERY", "DELIVERIES")),
        ("usage", "One row per day", ("usage", "usage rows")),
        ("tkt", "Support tickets. Loaded nightly.", ("Support ticket", "Support tickets")),
    ],
)
def test_table_nouns_keep_name_or_short_comment(name, comment, expected):
    table = Table(name, name, [], comment=comment)
    assert (format_row_noun(table), format_rows_noun(table)) == expected


def test_column_noun_ignores_long_comment():
    assert format_column_noun(Column("amt", "DOUBLE", 0, comment="Amount, excl. tax.")) == "“Amount, excl. tax”"
    assert format_column_noun(Column("amt", "DOUBLE", 0, comment="word " * 40)) == "amt"


def test_group_is_described_by_category_that_occurred():
    def build_attribution(category, share, effect):
        expression = ColumnExpression(0, 0, Transform.EQUALS, category)
        spec = FeatureSpec(FeatureSource.EVENTS, JoinPath(), Statistic.MEAN, 1.0, expression)
        values = np.array([share])
        preferences = compute_feature_preferences(spec, values, 0.25)
        phrase = Phrase.from_subject(category)
        group = FeatureGroup("tickets", "topic")
        return Attribution(group, category, lambda _: values.astype(str), np.array([effect]), phrase, None, preferences)

    attributions = [build_attribution("praise", 0.0, 0.3), build_attribution("outage", 1.0, 0.1)]
    explanation = Explanation({"query_index": np.arange(1)}, np.array([0.5]), np.array([0.1]), attributions)
    columns = explanation.select_top_attributions(5, ("lowers it", "raises it"))
    assert list(columns["reason"]) == ["outage is 1, which raises it."] and columns["effect"] == pytest.approx([0.4])


@pytest.mark.slow
def test_reasons_use_current_comments_and_stored_typical_values(con):
    con.execute("""
        CREATE TABLE Accounts AS SELECT i AS id, ['Gold', 'Iron', 'Iron'][1 + i % 3] AS Tier, i % 101 AS mrr,
            CASE WHEN i >= 30 THEN 50 * (i % 3 = 0)::INTEGER + i % 101 END AS spend FROM range(333) AS _(i);
        CREATE TEMP TABLE model AS FROM rt_fit('Accounts', 'spend');
        COMMENT ON COLUMN Accounts.mrr IS 'Monthly {revenue}'""")
    call = "SELECT reason, typical_value FROM rt_explain('Accounts', 'spend', fitted := 'model', top := 2, rows := {})"
    expected = [
        ("Monthly {revenue} is 3 (45 is typical), which lowers the prediction.", "45"),
        ("The Account's Tier is 'Gold' ('Iron' is typical), which raises the prediction.", "Iron"),
    ]
    assert sorted(con.execute(call.format("'id = 3'")).fetchall()) == expected
    assert sorted(con.execute(call.format("'id < 9'") + " WHERE id = 3").fetchall()) == expected


@pytest.mark.slow
def test_absent_parents_and_children_give_one_reason(con):
    con.execute("""
        CREATE TABLE users AS SELECT range AS id FROM range(240);
        CREATE TABLE orders AS SELECT i AS id, 2 * (i % 120) AS user_id FROM range(300) AS _(i);
        CREATE TABLE lines AS SELECT i // 2 AS order_id, i % 7 AS qty FROM range(600) AS _(i);
        CREATE OR REPLACE TABLE users AS SELECT id, CASE WHEN id >= 10 THEN id % 2 = 1 END AS left_us FROM users""")
    sql = "SELECT source_table, reason FROM rt_explain('users', 'left_us', rows := 'id = 3', top := 100)"
    rows = con.execute(sql).fetchall()
    assert rows[0][1].startswith("No orders") and "lines" not in dict(rows)
