"""Turns a task into rt_predict calls, under the frozen or the rolling protocol."""

import time
import warnings
from dataclasses import dataclass
from datetime import datetime

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection

import duckrt
from benchmarks.harness.tasks import Task
from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import quote_identifier, quote_literal
from duckrt.model.text_embeddings import embed_texts
from duckrt.pretraining.sources import SourceDatabase, load_relbench_database
from duckrt.pretraining.sql_names import format_name

LABELS = "task_labels"

# Each is the SQL of the task's manifest, said as a forecast, with the arguments that it needs.
EXPRESSIONS: dict[str, tuple[str, dict[str, object]]] = {
    "large-shop/churn": ("count(orders.*) = 0", {}),
    "rel-f1/driver-dnf": ("bool_or(results.statusId <> 1)", {}),
    "rel-f1/driver-top3": ("min(qualifying.position) <= 3", {}),
    "rel-f1/driver-position": ("avg(results.positionOrder)", {}),
    "rel-f1/driver-circuit-compete": (
        "list(races.circuitId)",
        {"via": ["results.driverId", "results.raceId"]},
    ),
}

PREDICTION_COLUMNS = {
    "binary": "probability",
    "regression": "median",
    "multiclass": "prediction",
    "ranking": "list(prediction ORDER BY rank)",
}


@dataclass(frozen=True)
class Settings:
    split: str = "test"
    protocol: str = "frozen"
    head: str | None = None
    model: str | None = None
    infer: bool = False
    threads: int | None = None
    cells: int | None = None


def connect(settings: Settings) -> DuckDBPyConnection:
    return duckdb.connect(config={"threads": settings.threads} if settings.threads else {})


def predict(task: Task, settings: Settings) -> tuple[pa.Table, float]:
    """duckrt's predictions, and the seconds from loaded tables to having them."""
    with connect(settings) as con:
        queries = prepare(con, task, settings)
        start = time.perf_counter()
        duckrt.register(con)
        with warnings.catch_warnings():
            # DuckDB recommends con.sql() to save a copy, but that would plan each call twice.
            warnings.filterwarnings("ignore", "Arrow output on a DB-API result")
            predictions = pa.concat_tables([con.execute(query).to_arrow_table() for query in queries])
        return predictions, time.perf_counter() - start


def warm_up(settings: Settings, embeds_text: bool = True) -> None:
    """One small call, so that imports and the loading of weights are outside the timings.

    `embeds_text` also loads the text embedder, which only a fill-in uses with the built-in model.
    """
    with connect(settings) as con:
        con.execute("""
            CREATE TABLE people AS SELECT i AS id, 'person ' || i AS name FROM range(100) r(i);
            CREATE TABLE visits AS
            SELECT i AS id, (hash(i) % 100)::BIGINT AS person, DATE '2020-01-01' + (i // 4)::INT AS seen
            FROM range(1500) r(i)
        """)
        source = SourceDatabase("warm-up", ["people.id", "visits.id"], ["visits.person -> people.id"], ["visits.seen"])
        options = {"horizon": "30 days", **_build_shared_options(source, settings), **_build_schema_options(source)}
        duckrt.register(con)
        con.execute(f"FROM {_build_call_sql('people', 'count(visits.*) = 0', options)}").fetchall()
    if embeds_text:
        embed_texts(["warm-up"])


def prepare(con: DuckDBPyConnection, task: Task, settings: Settings) -> list[str]:
    """Load the task's database without the predictions, and return the queries that predict them."""
    source = load_relbench_database(con, task.directory)
    if not task.is_forecast:
        return [_prepare_fill_in(con, task, source, settings)]
    if settings.protocol == "rolling":
        return _build_forecast_queries(task, source, settings)
    return [_prepare_label_table(con, task, source, settings)]


def _prepare_label_table(con: DuckDBPyConnection, task: Task, source: SourceDatabase, settings: Settings) -> str:
    entity, time_column, target = map(quote_identifier, (task.entity, task.time, task.target))
    label = f"{target}::BOOLEAN" if task.kind == "binary" else target
    train_paths = [
        str(task.get_split_path(split)) for split in (["train", "val"] if settings.split == "test" else ["train"])
    ]
    con.execute(
        f"""
        CREATE TABLE {LABELS} AS
        SELECT {entity}, {time_column}, {label} AS {target} FROM read_parquet($known)
        UNION ALL SELECT {entity}, {time_column}, NULL FROM read_parquet($asked)
        """,
        {"known": train_paths, "asked": str(task.get_split_path(settings.split))},
    )
    linked = {task.entity: task.entity_table}
    if task.kind == "ranking":
        linked[task.target] = task.manifest["dst_entity_table"]
    source.links += [
        f"{format_name(LABELS, c)} -> {format_name(table, task.get_key_column(table))}" for c, table in linked.items()
    ]
    source.times.append(format_name(LABELS, task.time))
    options = {
        "anchor": task.get_cutoff_time(settings.split),
        "horizon": task.horizon,
        **_build_task_options(task, _get_column_type(con, LABELS, task.target)),
        **_build_shared_options(source, settings),
    }
    return _build_predictions_sql(
        task, f"{entity} AS entity, {time_column} AS time", _build_call_sql(LABELS, format_name(task.target), options)
    )


def _build_forecast_queries(task: Task, source: SourceDatabase, settings: Settings) -> list[str]:
    if str(task) not in EXPRESSIONS:
        raise DuckrtError(f"The rolling protocol needs an expression, and has one for {', '.join(EXPRESSIONS)}.")
    expression, extra = EXPRESSIONS[str(task)]
    key = task.get_key_column(task.entity_table)
    entities_by_anchor: dict[datetime, list[object]] = {}
    for row in task.read_labels(settings.split).to_pylist():
        entities_by_anchor.setdefault(row["time"], []).append(row["entity"])
    queries = []
    for anchor, entities in sorted(entities_by_anchor.items()):
        options = {
            "anchor": anchor,
            "horizon": task.horizon,
            "rows": _build_membership_sql(key, entities),
            **extra,
            **_build_task_options(task, None),
            **_build_shared_options(source, settings),
        }
        call = _build_call_sql(format_name(task.entity_table), expression, options)
        queries.append(
            _build_predictions_sql(task, f"{quote_identifier(key)} AS entity, as_of::TIMESTAMP AS time", call)
        )
    return queries


def _prepare_fill_in(con: DuckDBPyConnection, task: Task, source: SourceDatabase, settings: Settings) -> str:
    table = task.entity_table
    key = task.get_key_column(task.entity_table)
    rows = _build_membership_sql(key, task.read_labels(settings.split)["entity"].to_pylist())
    con.execute(
        f"UPDATE {quote_identifier(table)} SET {quote_identifier(task.target)} = NULL "
        f"WHERE {quote_identifier(task.database['tables'][table]['time_col'])} > ? OR {rows}",
        [task.get_cutoff_time(settings.split)],
    )
    options = {
        "rows": rows,
        **_build_task_options(task, _get_column_type(con, table, task.target)),
        **_build_shared_options(source, settings),
    }
    return _build_predictions_sql(
        task,
        f"{quote_identifier(key)} AS entity",
        _build_call_sql(format_name(table), format_name(task.target), options),
    )


def _get_column_type(con: DuckDBPyConnection, table: str, column: str) -> str:
    return str(con.sql(f"SELECT {quote_identifier(column)} FROM {quote_identifier(table)}").types[0])


def _build_task_options(task: Task, target_type: str | None) -> dict[str, object]:
    options: dict[str, object] = {}
    if removed := task.manifest.get("remove_columns"):
        options["exclude"] = [format_name(table, column) for table, column in removed]
    if task.kind == "ranking":
        options["k"] = task.manifest["eval_k"]
    elif target_type and task.kind != {"BOOLEAN": "binary", "VARCHAR": "multiclass"}.get(target_type, "regression"):
        options["kind"] = task.kind
    return options


def _build_schema_options(source: SourceDatabase) -> dict[str, object]:
    given = {"keys": source.keys, "links": source.links, "times": source.times}
    return {**{name: items for name, items in given.items() if items}, "infer": False}


def _build_shared_options(source: SourceDatabase, settings: Settings) -> dict[str, object]:
    chosen = {name: value for name in ("head", "model", "cells") if (value := getattr(settings, name))}
    return {**({} if settings.infer else _build_schema_options(source)), **chosen}


def _build_predictions_sql(task: Task, identity: str, call: str) -> str:
    grouping = " GROUP BY ALL" if task.kind == "ranking" else ""
    return f"SELECT {identity}, {PREDICTION_COLUMNS[task.kind]} AS answer FROM {call}{grouping}"


def _build_call_sql(table: str, column: str, options: dict[str, object]) -> str:
    named = (f"{name} := {_format_sql_value(value)}" for name, value in options.items())
    return f"rt_predict({quote_literal(table)}, {quote_literal(column)}, {', '.join(named)})"


def _build_membership_sql(key: str, values: list[object]) -> str:
    return f"{format_name(key)} IN ({', '.join(map(_format_sql_value, values))})"


def _format_sql_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_sql_value, value))}]"
    if isinstance(value, datetime):
        return f"TIMESTAMP '{value}'"
    return str(value) if isinstance(value, int) else quote_literal(str(value))
