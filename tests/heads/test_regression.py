"""Regression on numbers, dates and timestamps, through SQL."""

from datetime import timedelta

import pytest

pytestmark = pytest.mark.slow

IS_ORDERED_SQL = "bool_and(lower <= median AND median <= upper)"


def create_cases(db, label_sql):
    """Create a table whose `y` is NULL in a third of the rows. `x` is a feature, and `u` is hidden uniform noise."""
    db.execute(f"""
        CREATE TEMP TABLE truth AS SELECT id, x, {label_sql} AS y FROM (
            SELECT i AS id, (hash(i || 'x') % 1000) / 1000 AS x, (hash(i || 'u') % 10000 + 0.5) / 10000 AS u
            FROM range(1500) _(i));
        CREATE TABLE cases AS SELECT id, x, CASE WHEN id % 3 > 0 THEN y END AS y FROM truth;
    """)


def aggregate_predictions(rows, aggregates, arguments=""):
    return rows(f"SELECT {aggregates} FROM rt_predict('cases', 'y'{arguments}) JOIN truth USING (id)")[0]


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_regression_calibrates_intervals_and_means_of_a_skewed_target(db, rows, level):
    create_cases(db, "-ln(u) * (1 + 20 * x)")
    coverage, mean_ratio, median_ratio, is_ordered = aggregate_predictions(
        rows,
        f"avg((y BETWEEN lower AND upper)::INTEGER), sum(prediction) / sum(y), sum(median) / sum(y), {IS_ORDERED_SQL}",
        f", level := {level}",
    )
    assert coverage == pytest.approx(level, abs=0.08)
    assert mean_ratio == pytest.approx(1, abs=0.15)
    assert median_ratio < mean_ratio
    assert is_ordered


def test_regression_of_a_zero_inflated_count_is_never_negative(db, rows):
    create_cases(db, "CASE WHEN u < 0.3 * x * x THEN 1 + id % 7 ELSE 0 END")
    minimum, max_median, correlation, mean_ratio = aggregate_predictions(
        rows, "min(least(prediction, median, lower)), max(median), corr(prediction, x), sum(prediction) / sum(y)"
    )
    assert minimum == 0
    assert max_median < 1
    assert correlation > 0.5
    assert mean_ratio == pytest.approx(1, abs=0.35)


def test_regression_is_robust_to_a_huge_and_an_infinite_label(db, rows):
    create_cases(
        db, "CASE WHEN id = 1 THEN 1e9 WHEN id = 2 THEN 'inf' WHEN u < 0.2 * x THEN 20 + 50 * x ELSE 0 END::DOUBLE"
    )
    median, distinct_count, is_finite = aggregate_predictions(
        rows, "median(prediction), count(DISTINCT prediction), bool_and(isfinite(upper))"
    )
    assert 0 < median < 30
    assert distinct_count > 100
    assert is_finite


@pytest.mark.parametrize(
    ("expected_type", "label_sql", "max_error"),
    [
        ("DATE", "DATE '2020-01-01' + (x * 300)::INTEGER", 15),
        ("TIMESTAMP", "TIMESTAMP '2020-01-01' + to_hours((x * 100)::INTEGER)", timedelta(hours=5)),
    ],
)
def test_regression_preserves_date_and_timestamp_types(db, rows, expected_type, label_sql, max_error):
    create_cases(db, label_sql)
    actual_type, error, is_ordered = aggregate_predictions(
        rows, f"min(typeof(prediction)), median(greatest(median - y, y - median)), {IS_ORDERED_SQL}"
    )
    assert actual_type == expected_type
    assert error < max_error
    assert is_ordered


def test_next_event_time_is_within_the_horizon(rows):
    call = "rt_predict('people', 'min(loans.lent_at)', '2023-06-20', horizon := '30 days')"
    is_within = "bool_and(lower >= as_of AND upper <= as_of + INTERVAL 30 DAY)"
    assert rows(f"SELECT {is_within}, {IS_ORDERED_SQL}, min(probability_defined) > 0.9 FROM {call}") == [
        (True, True, True)
    ]


def test_regression_never_predicts_below_a_frequent_minimum(db, rows):
    create_cases(db, "greatest(1, 6 * x - 1 + 2 * u)")
    (minimum,) = aggregate_predictions(rows, "min(least(lower, median, prediction))")
    assert minimum >= 1 - 1e-6
