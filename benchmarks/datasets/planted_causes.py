"""Generated databases in which one column causes the label, among many that do not.

Time runs in periods of 30 days. In a forecast, a member with the cause at the end of one period makes a claim in
the next far more often than one without it.
"""

from dataclasses import dataclass

from duckdb import DuckDBPyConnection

PERIODS = 12
ANCHOR = "TIMESTAMP '2023-12-27'"  # the end of the last period
FORECAST = f"{ANCHOR}, horizon := '30 days'"

DATABASE = """
CREATE OR REPLACE TEMP MACRO chance(id, purpose) AS (hash(id || purpose || {seed}) % 1000000 + 0.5) / 1000000;
CREATE OR REPLACE TEMP MACRO pick(choices, id, purpose) AS choices[1 + floor(chance(id, purpose) * len(choices))::INT];
CREATE OR REPLACE TEMP MACRO during(period, id) AS
    TIMESTAMP '2023-01-01' + to_minutes(((period + 0.001 + 0.998 * chance(id, 'minute')) * 43200)::INTEGER);

CREATE TABLE branches AS
SELECT id, pick(['city', 'town', 'airport', 'mall'], id, 'site') AS site, round(chance(id, 'staff') * 40) AS staff
FROM range(60) AS _(id);

CREATE TABLE members AS
SELECT
    id,
    floor(chance(id, 'branch') * 60)::BIGINT AS branch_id,
    pick(['trial', 'basic', 'plus', 'family', 'student'], id, 'plan') AS plan,
    pick(['web', 'phone', 'shop'], id, 'channel') AS channel,
    18 + round(chance(id, 'age') * 60) AS age,
    round(chance(id, 'income') ** 2 * 90000) AS income
FROM range({members}) AS _(id);

CREATE TEMP TABLE periods AS
SELECT id AS member_id, period, id || '/' || period AS p FROM members, range({periods}) AS _(period);

CREATE TABLE payments AS
SELECT
    member_id,
    during(period, p || 'pay' || n) AS paid_at,
    round(CASE WHEN chance(p || n, 'large') < 0.1 THEN 400 ELSE 10 END + 50 * chance(p || n, 'amount'), 2) AS amount,
    pick(['card', 'cash', 'transfer'], p || n, 'method') AS method
FROM periods, range(2) AS _(n) WHERE chance(p || n, 'pays') < 0.8;

CREATE TABLE tickets AS
SELECT
    member_id,
    during(period, p || 'ticket') AS opened_at,
    pick(['outage', 'billing', 'praise', 'question'], p, 'topic') AS topic,
    round(chance(p, 'wait') * 60) AS minutes
FROM periods WHERE chance(p, 'asks') < 0.7;

CREATE TABLE visits AS
SELECT member_id, during(period, p || 'visit' || n) AS visited_at, pick(['gym', 'pool'], p || n, 'room') AS room
FROM periods, range(3) AS _(n) WHERE chance(p, 'comes') < 0.8 AND (n = 0 OR chance(p || n, 'again') < 0.5);

"""
REMARK = """
ALTER TABLE members ADD COLUMN remark VARCHAR;
UPDATE members SET remark = concat_ws(' ',
    pick(['I think', 'Honestly', 'My partner says', 'To be fair', 'Last week'], id, 'opening'), 'the',
    pick(['locker', 'shower', 'sauna', 'treadmill', 'car park', 'front desk', 'cafe', 'app'], id, 'subject'), 'was',
    pick(['broken', 'fine', 'busy', 'new', 'quiet'], id, 'verdict'),
    pick(['again', 'on Monday', 'all evening', 'as usual', 'this time', 'for once'], id, 'ending'))
"""


@dataclass(frozen=True)
class PlantedCause:
    table: str
    column: str
    condition: str  # true of a member `m` with the cause at the time `t`
    target: str  # a forecast, or the SQL for a label, which may read `hit`
    extra_setup: str = ""

    @property
    def is_forecast(self) -> bool:
        return "claims" in self.target

    @property
    def arguments(self) -> str:
        if self.is_forecast:
            return f"'members', '{self.target}', {FORECAST}"
        return f"'members', 'label', {ANCHOR}"

    def build_affected_sql(self) -> str:
        """The predicted members that have the cause."""
        is_predicted = "true" if self.is_forecast else "label IS NULL"
        return f"SELECT id FROM members m, (SELECT {ANCHOR} AS t) WHERE {self.condition} AND {is_predicted}"

    def create(self, con: DuckDBPyConnection, members: int, seed: int) -> None:
        con.execute(DATABASE.format(seed=seed, members=members, periods=PERIODS) + self.extra_setup)
        hit = f"chance(m.id || t, 'hit') < CASE WHEN {self.condition} THEN 0.8 ELSE 0.1 END"
        if self.is_forecast:
            con.execute(f"""
                CREATE TABLE claims AS
                SELECT m.id AS member_id, during(period, p) AS claimed_at, round(50 + 50 * chance(p, 'cost')) AS cost
                FROM (SELECT *, TIMESTAMP '2023-01-01' + to_days(30 * period::INTEGER) AS t FROM periods)
                JOIN members m ON m.id = member_id WHERE {hit}""")
        else:
            con.execute(f"""
                CREATE OR REPLACE TABLE members AS
                SELECT * EXCLUDE (hit), CASE WHEN chance(id, 'known') < 0.75 THEN {self.target} END AS label
                FROM (SELECT m.*, {hit} AS hit FROM members m, (SELECT {ANCHOR} AS t))""")


def _build_recent_event_sql(table: str, time: str, condition: str = "true") -> str:
    return (
        f"EXISTS (FROM {table} WHERE member_id = m.id AND {time} <= t AND {time} > t - INTERVAL 30 DAY AND {condition})"
    )


_CLAIMS = "count(claims.*) > 0"
_COST = "sum(claims.cost)"
_AT_AIRPORT = "m.branch_id IN (SELECT id FROM branches WHERE site = 'airport')"
_OUTAGE = _build_recent_event_sql("tickets", "opened_at", "topic = 'outage'")
_CLASSES = "CASE WHEN hit THEN 'urgent' ELSE pick(['low', 'normal', 'high'], id, 'class') END"

CASES = {
    "own category, forecast": PlantedCause("members", "plan", "m.plan = 'trial'", _CLAIMS),
    "own number, fill-in": PlantedCause(
        "members", "age", "m.age > 65", "100 * hit::INTEGER + 30 * chance(id, 'noise')"
    ),
    "parent's category, fill-in": PlantedCause("branches", "site", _AT_AIRPORT, "hit"),
    "event's category, forecast": PlantedCause("tickets", "topic", _OUTAGE, _CLAIMS),
    "event's amount, forecast": PlantedCause(
        "payments", "amount", _build_recent_event_sql("payments", "paid_at", "amount > 300"), _COST
    ),
    "silence, forecast": PlantedCause(
        "visits", "visited_at", f"NOT {_build_recent_event_sql('visits', 'visited_at')}", _CLAIMS
    ),
    "own category, classes": PlantedCause("members", "plan", "m.plan = 'trial'", _CLASSES),
    "a word in a text, fill-in": PlantedCause("members", "remark", "m.remark LIKE '%broken%'", "hit", REMARK),
}


def measure_top_reason_accuracy(con: DuckDBPyConnection, case: PlantedCause, reasons: str) -> tuple[float, int]:
    """Of the affected rows: the share whose strongest reason is the cause and raises the answer, and their number."""
    return con.execute(
        f"""
        SELECT avg(coalesce(top = [?, ?] AND effect > 0, false)::INTEGER), count(*)
        FROM ({case.build_affected_sql()}) LEFT JOIN (
            SELECT id, arg_max([source_table, source_column], abs(effect)) AS top,
                arg_max(effect, abs(effect)) AS effect
            FROM {reasons} GROUP BY id
        ) USING (id)""",
        [case.table, case.column],
    ).fetchall()[0]
