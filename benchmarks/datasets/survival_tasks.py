"""time_until() tasks, each with the SQL that gives a Cox model the same inputs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SurvivalBenchmark:
    setup_sql: str  # `{data}` is a directory of databases
    table: str
    target: str
    step_days: int
    step_count: int
    anchors: dict[str, str]  # by split
    features_sql: str  # `id` and the features of the entities at risk at `$anchor`
    events_sql: str  # (id, time) of every event, also after the anchors
    arguments: str = ""
    truth_sql: str | None = None  # (id, probability) of an event within `$days` of `$anchor`


# A lifetime is Weibull: the cumulative hazard at an age of t days is exp(log_risk) * (t / 500) ** 1.3.
_SUBSCRIPTIONS_SQL = """
CREATE TEMP MACRO draw_uniform(id, salt) AS (md5_number_lower(id || ':' || salt) % 999983 + 0.5) / 999983;
CREATE TEMP MACRO cumulative_hazard(log_risk, age) AS exp(log_risk) * (epoch(age) / 86400 / 500) ** 1.3;
CREATE TEMP TABLE truth AS
SELECT range AS id, TIMESTAMP '2020-01-01' + to_minutes((draw_uniform(range, 0) * 1460 * 1440)::INT) AS started_at,
    ['basic', 'plus', 'pro'][1 + range % 3] AS plan, round(10 * draw_uniform(range, 1), 1) AS seats,
    round(50 * draw_uniform(range, 2)) AS discount, draw_uniform(range, 3) < 0.4 AS autopay,
    round(draw_uniform(range, 4), 2) AS noise, {log_risk} AS log_risk,
    started_at + to_seconds(86400 * 500 * (-ln(draw_uniform(range, 5)) / exp(log_risk)) ** (1 / 1.3)) AS ended_at
FROM range(8000);
CREATE TABLE subscriptions AS
SELECT * EXCLUDE (log_risk) REPLACE (if(ended_at < '2024-01-01', ended_at, NULL) AS ended_at) FROM truth"""


def _build_subscriptions_benchmark(log_risk_sql: str) -> SurvivalBenchmark:
    return SurvivalBenchmark(
        _SUBSCRIPTIONS_SQL.replace("{log_risk}", log_risk_sql),
        "subscriptions",
        "time_until(subscriptions.ended_at)",
        step_days=30,
        step_count=12,
        anchors={"val": "2022-12-31", "test": "2023-12-31"},
        features_sql="""
            SELECT id, (plan = 'plus')::INT AS is_plus, (plan = 'pro')::INT AS is_pro, seats, discount,
                autopay::INT AS autopay, noise, ln(30 + epoch($anchor - started_at) / 86400) AS log_age
            FROM truth WHERE started_at <= $anchor AND ended_at > $anchor""",
        events_sql="SELECT id, ended_at AS time FROM truth",
        truth_sql="""
            SELECT id, 1 - exp(cumulative_hazard(log_risk, $anchor - started_at)
                - cumulative_hazard(log_risk, $anchor + to_days($days) - started_at)) AS probability
            FROM truth WHERE started_at <= $anchor""",
    )


def _build_load_sql(database: str, *tables: str) -> str:
    return ";".join(f"CREATE TABLE {table} AS FROM '{{data}}/{database}/db/{table}.parquet'" for table in tables)


def _build_activity_sql(time_sql: str, created_sql: str) -> str:
    """Return aggregates for the age, the recency and the event counts of an entity."""
    counts = [
        f"ln(1 + count({time_sql}) FILTER ({time_sql} > $anchor - to_days({days}))) AS count_{days}"
        for days in (7, 30, 90, 365, 10_000)
    ]
    return f"""ln(1 + epoch($anchor - any_value({created_sql})) / 86400) AS log_age,
        ln(1 + epoch($anchor - coalesce(max({time_sql}), any_value({created_sql}))) / 86400) AS log_recency,
        {", ".join(counts)}"""


BENCHMARKS = {
    "proportional": _build_subscriptions_benchmark(
        "0.4 * (plan = 'basic')::INT - 0.12 * seats + 0.015 * discount - 0.6 * autopay::INT"
    ),
    "nonlinear": _build_subscriptions_benchmark(
        "0.05 * (seats - 5) ** 2 - 0.7 + if(plan = 'basic', 0.03 * discount, 0) - 0.6 * autopay::INT"
    ),
    "online-retail": SurvivalBenchmark(
        _build_load_sql("online-retail", "customers", "invoices"),
        "customers",
        "time_until(invoices.*)",
        step_days=7,
        step_count=8,
        anchors={"val": "2011-08-15", "test": "2011-10-10"},
        features_sql=f"""
            SELECT c.customer_id AS id, any_value(c.country = 'United Kingdom')::INT AS is_domestic,
                coalesce(avg(is_cancellation::INT), 0) AS cancelled, {_build_activity_sql("ts", "first_seen")}
            FROM customers c LEFT JOIN invoices i ON i.customer_id = c.customer_id AND ts <= $anchor
            WHERE first_seen <= $anchor GROUP BY 1""",
        events_sql="SELECT customer_id AS id, ts AS time FROM invoices",
    ),
    "stack-travel": SurvivalBenchmark(
        _build_load_sql("stack-travel", "users", "posts")
        + "; CREATE OR REPLACE TABLE posts AS SELECT Id, OwnerUserId, PostTypeId, CreationDate FROM posts",
        "users",
        "time_until(posts.*)",
        step_days=30,
        step_count=6,
        anchors={"val": "2016-01-01", "test": "2016-07-01"},
        features_sql=f"""
            SELECT u.Id AS id, avg((PostTypeId = 1)::INT) AS questions,
                {_build_activity_sql("p.CreationDate", "u.CreationDate")}
            FROM users u JOIN posts p ON OwnerUserId = u.Id AND p.CreationDate <= $anchor
            WHERE u.CreationDate <= $anchor GROUP BY 1 HAVING max(p.CreationDate) > $anchor - to_days(180)""",
        events_sql="SELECT OwnerUserId AS id, CreationDate AS time FROM posts",
        arguments=", active := '180 days', links := ['posts.OwnerUserId -> users.Id']",
    ),
}
