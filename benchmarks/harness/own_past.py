"""The rolling baseline: the mean of an entity's closed labels, from the task's own SQL and not duckrt's."""

import time

import pyarrow as pa

from benchmarks.harness.protocols import Settings, connect
from benchmarks.harness.tasks import Task
from duckrt.common.sql_text import quote_identifier, quote_literal
from duckrt.pretraining.sources import load_relbench_database


def predict(task: Task, settings: Settings) -> tuple[pa.Table, float]:
    """An entity with no past gets the mean of all closed labels."""
    horizon = f"INTERVAL {quote_literal(task.horizon)}"
    entity, time_column, target = map(quote_identifier, (task.entity, task.time, task.target))
    with connect(settings) as con:
        load_relbench_database(con, task.directory)
        con.register("asked", task.read_labels(settings.split).drop_columns("label"))
        start = time.perf_counter()
        con.execute(
            f"""
            CREATE TABLE timestamps AS
            SELECT DISTINCT unnest(generate_series(time - {horizon}, earliest, -{horizon})) AS timestamp
            FROM (SELECT DISTINCT time::TIMESTAMP AS time FROM asked),
                 (SELECT min({time_column})::TIMESTAMP AS earliest FROM read_parquet(?))
            """,
            [str(task.get_split_path("train"))],
        )
        con.execute("CREATE TABLE computed AS " + task.manifest["sql"].replace("{timedelta}", task.horizon))
        predictions = con.sql(f"""
            WITH past AS (
                SELECT {entity} AS entity, {time_column} + {horizon} AS closed, {target}::DOUBLE AS label
                FROM computed
            ), everyone AS (
                SELECT time, avg(label) AS mean
                FROM (SELECT DISTINCT time FROM asked) JOIN past ON closed <= time GROUP BY time
            )
            SELECT asked.entity, time, coalesce(avg(label), any_value(mean)) AS answer
            FROM asked JOIN everyone USING (time)
            LEFT JOIN past ON past.entity = asked.entity AND closed <= time
            GROUP BY asked.entity, time
        """).to_arrow_table()
        return predictions, time.perf_counter() - start
