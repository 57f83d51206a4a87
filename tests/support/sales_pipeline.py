"""A generated event history, and the tables that an application which updates rows in place holds on a given date."""

import duckdb

import duckrt

UNIFORM_MACRO_SQL = "CREATE TEMP MACRO uniform(id, salt) AS (md5_number_lower(id || salt) % 1000000 + 0.5) / 1000000"


def create_connection():
    con = duckdb.connect(config={"threads": 1})
    duckrt.register(con)
    con.execute(UNIFORM_MACRO_SQL)
    return con


def create_snapshot(date, seed=0, deal_count=2400, max_delay_days=60):
    """Return a database as it stood on `date`. The schema `history` holds 2023 and the first half of 2024 in full.

    A deal's stage and value are written when it closes, and its demo_date is planned. A call is loaded days late.
    """
    con = create_connection()
    con.execute(f"""
        CREATE TEMP MACRO draw(id, salt) AS uniform(id, salt || {seed});
        CREATE TABLE agents AS SELECT range AS id, 'region' || range % 3 AS region FROM range(25);
        CREATE SCHEMA history;
        CREATE TABLE history.deals AS
        SELECT range AS id, floor(25 * draw(range, 'agent') ** 1.5)::BIGINT AS agent_id,
            TIMESTAMP '2023-01-01' + to_minutes((draw(range, 'created') * 545 * 1440)::BIGINT) AS created_at,
            round(100 + 900 * draw(range, 'quote')) AS quote,
            created_at::DATE + 3 + floor(40 * draw(range, 'demo'))::INTEGER AS demo_date,
            created_at + to_minutes(60 + (draw(range, 'delay') * {max_delay_days} * 1440)::BIGINT) AS closed_at,
            draw(range, 'won') < 0.95 - quote / 1400 AS is_won
        FROM range({deal_count});
        CREATE TABLE history.calls AS
        SELECT range AS id, floor(25 * draw(range, 'caller') ** 2)::BIGINT AS agent_id,
            TIMESTAMP '2023-01-01' + to_minutes((draw(range, 'called') * 545 * 1440)::BIGINT) AS called_at,
            called_at + to_minutes((draw(range, 'loaded') * 12 * 1440)::BIGINT) AS loaded_at,
            round(30 * draw(range, 'minutes')) AS minutes
        FROM range({deal_count // 2});
        CREATE TABLE calls AS FROM history.calls WHERE loaded_at <= '{date}';
        CREATE TABLE deals AS
        SELECT id, agent_id, created_at, quote, demo_date,
            CASE WHEN is_closed THEN closed_at END AS closed_at,
            CASE WHEN NOT is_closed THEN 'open' WHEN is_won THEN 'won' ELSE 'lost' END AS stage,
            CASE WHEN is_closed THEN quote * is_won::INTEGER END AS close_value
        FROM (SELECT *, closed_at <= '{date}' AS is_closed FROM history.deals) WHERE created_at <= '{date}'
    """)
    return con


def fetch_availability(con, arguments=""):
    """Return `table.column` -> rt_schema()'s available_at, for the columns that have one."""
    sql = f"SELECT table_name || '.' || column_name, available_at FROM rt_schema({arguments})"
    return {name: date for name, date in con.execute(sql).fetchall() if date}
