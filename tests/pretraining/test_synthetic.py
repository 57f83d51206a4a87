import duckdb
import numpy as np
import pytest

from duckrt.common.sql_text import quote_identifier
from duckrt.pretraining.relations import build_link_condition_sql, count_rows
from duckrt.pretraining.synthetic import generate_database
from duckrt.pretraining.synthetic.demand_tables import sample_demand_events
from duckrt.pretraining.synthetic.entities import sample_entities
from duckrt.pretraining.synthetic.events import sample_spells
from duckrt.pretraining.synthetic.names import TableKind
from duckrt.pretraining.synthetic.state import GeneratorState
from duckrt.pretraining.synthetic.tables import write_tables


def create_database(seed):
    con = duckdb.connect(config={"threads": 1})
    return con, generate_database(con, seed).read_schema(con)


@pytest.mark.parametrize("seed", range(12))
def test_generate_database_has_unique_keys_and_valid_links(seed):
    con, schema = create_database(seed)
    assert {name for (name,) in con.execute("SHOW TABLES").fetchall()} == {table.name for table in schema.tables}
    assert 8_000 <= sum(count_rows(con, table) for table in schema.tables) <= 60_000
    for table in schema.tables:
        for key in table.key_columns:
            sql = f"SELECT count(DISTINCT {quote_identifier(key.name)}) FROM {table.sql_name}"
            assert con.execute(sql).fetchall() == [(count_rows(con, table),)]
    for link in schema.links:
        violations = [f"{quote_identifier('parent', link.parent_columns[0].name)} IS NULL"]
        if link.child.time_column and link.parent.time_column:
            child_time = quote_identifier("child", link.child.time_column.name)
            parent_time = quote_identifier("parent", link.parent.time_column.name)
            violations.append(f"{child_time} < {parent_time}")
        assert not con.execute(f"""
            FROM {link.child.sql_name} child
            LEFT JOIN {link.parent.sql_name} parent ON {build_link_condition_sql(link, "child", "parent")}
            WHERE {quote_identifier("child", link.columns[0].name)} IS NOT NULL AND ({" OR ".join(violations)}) LIMIT 1
        """).fetchall()


def test_generate_database_is_deterministic_for_a_seed():
    def compute_checksums(seed):
        con, schema = create_database(seed)
        return [con.execute(f"SELECT sum(hash(t)) FROM {table.sql_name} t").fetchone() for table in schema.tables]

    assert compute_checksums(1) == compute_checksums(1) != compute_checksums(2)


def write_entity_tables(seed, period_days, sample_table):
    """Write 40 entities and the table that `sample_table` samples for them. Return the connection and the source."""
    state = GeneratorState(np.random.default_rng(seed), period_days, 40)
    entities = sample_entities(state, TableKind.ACTOR, 40, [])
    con = duckdb.connect(config={"threads": 1})
    return con, write_tables(con, state, [entities.table, sample_table(state, entities).table], "database")


@pytest.mark.parametrize(("period_days", "unit"), [(1, "day"), (7, "week"), (365.25 / 12, "month"), (365.25, "year")])
def test_sample_demand_events_has_one_date_for_each_calendar_period(period_days, unit):
    con, source = write_entity_tables(0, period_days, sample_demand_events)
    table_name = source.times[-1].partition(".")[0]
    con.execute(f"CREATE TEMP TABLE dates AS SELECT DISTINCT {source.times[-1]} AS date FROM {table_name}")
    assert con.execute(f"""
        SELECT count(*) > 20, bool_and(day = first_day + INTERVAL (datediff('{unit}', first_day, day)) {unit})
        FROM (SELECT date + 1 AS day, min(day) OVER () AS first_day FROM dates) -- a month's last day varies
    """).fetchall() == [(True, True)]


def test_sample_spells_leaves_the_end_and_the_outcome_of_open_rows_null():
    sources = (write_entity_tables(seed, 7, lambda *args: sample_spells(*args, 200, [])) for seed in range(8))
    con, source = next((con, source) for con, source in sources if source.available_at)
    outcome, end = source.available_at[0].split(" -> ")
    assert con.execute(f"""
        SELECT bool_and(({end} IS NULL) = ({outcome} IS NULL)), bool_and({end} >= {source.times[-1]}),
               count({end}) BETWEEN 1 AND count(*) - 1
        FROM {outcome.partition(".")[0]}
    """).fetchall() == [(True, True, True)]


@pytest.mark.slow
def test_generate_database_gives_partly_autocorrelated_event_counts():
    correlations = []
    for seed in range(10):
        con, schema = create_database(seed)
        links = [link for link in schema.links if link.child.time_column and not link.parent.time_column]
        for link in links[:2]:
            [(correlation,)] = con.execute(f"""
                SELECT corr(ln(1 + earlier_count), ln(1 + later_count)) FROM (
                    SELECT count_if(decile = 8) AS earlier_count, count_if(decile = 9) AS later_count
                    FROM (SELECT {quote_identifier(link.columns[0].name)} AS entity,
                                 ntile(10) OVER (ORDER BY {quote_identifier(link.child.time_column.name)}) AS decile
                          FROM {link.child.sql_name})
                    GROUP BY entity)
            """).fetchall()
            correlations.append(correlation)
    assert 0.4 < np.nanmedian(correlations) < 0.95
