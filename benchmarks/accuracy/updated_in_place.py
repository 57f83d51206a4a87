"""Scores fill-ins on the open rows of real tables that are rewritten as if they were updated in place.

python -m benchmarks.accuracy.updated_in_place --data data/eval data/pretrain

Each table is predicted with no argument, and again with its closing date and late columns removed.
"""

import argparse
import logging
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
from sklearn.metrics import roc_auc_score

import duckrt
from duckrt.common.sql_text import quote_literal


@dataclass(frozen=True)
class Scenario:
    name: str
    database: str
    snapshot_date: str
    context_tables: dict[str, str | None]  # each with the time column that cuts it at the snapshot date
    # Over the schema `source`. It has id, opened_at, closed_at, outcome, final_status and final_amount, and features.
    history_sql: str


_QUESTIONS_SQL = """
    SELECT q.Id AS id, q.OwnerUserId AS user_id, length(q.Title) AS title_length, q.CreationDate AS opened_at,
        {closed_at_sql} AS closed_at, count(a.Id) >= 2 AS outcome,
        ['unanswered', 'answered', 'discussed'][least(count(a.Id), 2) + 1] AS final_status, count(a.Id) AS final_amount
    FROM source.posts q
    LEFT JOIN source.posts a ON a.ParentId = q.Id AND a.CreationDate <= q.CreationDate + INTERVAL 30 DAY
    WHERE q.PostTypeId = 1 AND q.CreationDate >= '2015-01-01' GROUP BY q.Id, q.OwnerUserId, q.Title, q.CreationDate"""

_ENROLMENTS = Scenario(
    "Enrolments: pass, in September 2014",
    "oulad",
    "2014-09-01",
    {"students": "first_registered", "courses": None},
    """SELECT enrollment_id AS id, e.* EXCLUDE (enrollment_id, registered_at), registered_at AS opened_at,
        decided_at AS closed_at, final_result IN ('Pass', 'Distinction') AS outcome, final_result AS final_status,
        (SELECT avg(score) FROM source.submissions s WHERE s.enrollment_id = e.enrollment_id) AS final_amount
    FROM source.enrollments e JOIN source.outcomes USING (enrollment_id)""",
)

SCENARIOS = (
    Scenario(
        "Loans: default",
        "berka-loans",
        "1998-01-01",  # the source has not yet recorded the defaults of most later loans
        {"accounts": "date", "districts": None, "transactions": "date"},
        # The source has no closing date, so each month of the term counts as six days.
        """SELECT loan_id AS id, account_id, amount, duration, payments, date AS opened_at,
            date + 6 * duration AS closed_at, status IN ('B', 'D') AS outcome,
            if(outcome, 'defaulted', 'repaid') AS final_status, amount * outcome::INTEGER AS final_amount
        FROM source.loans""",
    ),
    _ENROLMENTS,
    replace(_ENROLMENTS, name="Enrolments: pass, in January 2015", snapshot_date="2015-01-01"),
    Scenario(
        "Questions: two answers, closed at a review",
        "stack-travel",
        "2017-04-01",
        {"users": "CreationDate"},
        _QUESTIONS_SQL.format(closed_at_sql="q.CreationDate + to_days(30 + q.Id % 30)"),
    ),
    Scenario(
        "Questions: two answers, closed by the second",
        "stack-travel",
        "2017-04-01",
        {"users": "CreationDate"},
        _QUESTIONS_SQL.format(closed_at_sql="coalesce(min(a.CreationDate, 2)[2], q.CreationDate + INTERVAL 30 DAY)"),
    ),
)


def create_snapshot(con: duckdb.DuckDBPyConnection, scenario: Scenario, directory: Path) -> None:
    """Create `source.history`, and the table `cases` as it stood on the snapshot date."""
    con.execute("CREATE SCHEMA source")
    for path in (directory / "db").glob("*.parquet"):
        con.execute(f"CREATE VIEW source.{path.stem} AS FROM read_parquet({quote_literal(str(path))})")
    for name, time_column in scenario.context_tables.items():
        condition = f"coalesce({time_column} < '{scenario.snapshot_date}', true)" if time_column else "true"
        con.execute(f"CREATE TABLE {name} AS FROM source.{name} WHERE {condition}")
    con.execute(f"""
        CREATE TABLE source.history AS {scenario.history_sql};
        CREATE TABLE cases AS
        SELECT * EXCLUDE (is_closed, final_status, final_amount)
            REPLACE (if(is_closed, closed_at, NULL) AS closed_at, if(is_closed, outcome, NULL) AS outcome),
            if(is_closed, final_status, 'open') AS status, if(is_closed, final_amount, NULL) AS closing_value
        FROM (SELECT *, closed_at < '{scenario.snapshot_date}' AS is_closed FROM source.history)
        WHERE opened_at < '{scenario.snapshot_date}'""")


def score_open_rows(con: duckdb.DuckDBPyConnection) -> tuple[int, float, float, float]:
    """Return the number of open rows, their true rate, their mean probability and the AUROC in points."""
    rows = con.sql(
        "SELECT outcome, probability FROM rt_predict('cases', 'outcome') JOIN source.history USING (id)"
    ).df()
    auroc = 100 * float(roc_auc_score(rows["outcome"], rows["probability"]))
    return len(rows), rows["outcome"].mean(), rows["probability"].mean(), auroc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, nargs="+", required=True, metavar="DIRECTORY")
    parser.add_argument("--only", default="", help="run the scenarios whose name contains this")
    parser.add_argument("--notices", action="store_true", help="print each call's notices")
    arguments = parser.parse_args()
    logging.getLogger("duckrt").setLevel(logging.WARNING if arguments.notices else logging.ERROR)
    print("| Table | Open rows | True rate | Mean probability | AUROC | Mean, columns removed | AUROC, removed |")
    for scenario in (scenario for scenario in SCENARIOS if arguments.only in scenario.name):
        directory = next(root / scenario.database for root in arguments.data if (root / scenario.database).is_dir())
        with duckdb.connect(config={"threads": 1}) as con:
            duckrt.register(con)
            con.execute("SET enable_progress_bar = false")
            create_snapshot(con, scenario, directory)
            row_count, true_rate, mean, auroc = score_open_rows(con)
            con.execute(
                "CREATE OR REPLACE TABLE cases AS SELECT * EXCLUDE (closed_at, status, closing_value) FROM cases"
            )
            *_, control_mean, control_auroc = score_open_rows(con)
        print(
            f"| {scenario.name} | {row_count:,} | {true_rate:.3f} | {mean:.3f} | {auroc:.1f} "
            f"| {control_mean:.3f} | {control_auroc:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
