"""The same database through duckrt's SQL and through the official RT-J preprocessing, sampler and model."""

from collections import Counter

import duckdb
import numpy as np
import pytest
import torch
import yaml

from benchmarks.harness.tasks import Task
from benchmarks.rtj_task import build_rows_argument, load_label_table
from duckrt.model.cells import CellType
from duckrt.model.text_embeddings import embed_texts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CUTOFF = "2021-01-01"
CELL_COUNT = 1024
IDENTIFIER_NAME = "identifier of likes"
# The data avoids the cases in which the two visibility rules differ: events are years before any label, labels
# are further apart than the horizon, and the test split follows the others.
TABLES = {
    "regions": "SELECT i AS id, ['north', 'South West', NULL][i + 1] AS name, 'same' AS constant FROM range(3) _(i)",
    "users": """SELECT i AS id, i % 3 AS region, 20 + i * i AS age, i % 4 = 0 AS vip,
        TIMESTAMP '1990-01-01' + to_days(400 * i::INT) AS birth_date,
        CASE i WHEN 2 THEN 'nan'::DOUBLE WHEN 3 THEN NULL ELSE sqrt(i) END AS score FROM range(6) _(i)""",
    "items": "SELECT i AS id, 'Item ' || i AS title, (1.5 * i)::DOUBLE AS price FROM range(5) _(i)",
    "orders": """SELECT i AS id, i % 6 AS buyer, CASE WHEN i <> 7 THEN i * i % 5 END AS item,
        TIMESTAMP '2018-01-01' + to_days(11 * i::INT) AS placed, i % 4 AS qty FROM range(14) _(i)""",
    "likes": "SELECT i AS id, i % 6 AS fan, i % 5 AS item, i % 2 AS stars FROM range(6) _(i)",
}
LINKS = {
    "users": {"region": "regions"},
    "orders": {"buyer": "users", "item": "items"},
    "likes": {"fan": "users", "item": "items"},
}
LABELS_SQL = """
    SELECT TIMESTAMP '{start}' + to_days(40 * (i // 6)::INT) AS time, i % 6 AS user_id, (i * i % 7)::DOUBLE AS spend
    FROM range({row_count}) _(i)
"""
SPLITS = {"train": ("2020-01-01", 12), "val": ("2021-02-01", 6), "test": ("2021-06-01", 6)}
TASK_MANIFEST = {
    "name": "spending",
    "kind": "forecast",
    "task_type": "regression",
    "entity_table": "users",
    "entity_col": "user_id",
    "target_col": "spend",
    "time_col": "time",
    "timedelta": "30 days",
}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "toy"
    task = Task(directory, "spending")
    (directory / "db").mkdir(parents=True)
    task.get_split_path("test").parent.mkdir(parents=True)
    for name, sql in TABLES.items():
        duckdb.sql(sql).write_parquet(str(directory / "db" / f"{name}.parquet"))
    for split, (start, row_count) in SPLITS.items():
        duckdb.sql(LABELS_SQL.format(start=start, row_count=row_count)).write_parquet(str(task.get_split_path(split)))
    tables = {
        name: {"pkey": "id", "time_col": "placed" if name == "orders" else None, "fkeys": LINKS.get(name, {})}
        for name in TABLES
    }
    database_manifest = {"name": "toy", "val_timestamp": CUTOFF, "test_timestamp": "2021-06-01", "tables": tables}
    (directory / "manifest.yaml").write_text(yaml.safe_dump(database_manifest))
    task.get_split_path("test").with_name("manifest.yaml").write_text(yaml.safe_dump(TASK_MANIFEST))
    return task


@pytest.fixture(scope="module")
def official_sampler(task, tmp_path_factory):
    module = pytest.importorskip("benchmarks.peers.rtj_official")
    return module.OfficialSampler(task.directory, task.name, tmp_path_factory.mktemp("official"), embed_texts)


@pytest.fixture
def query_test_row(con, task, tiny_checkpoint):
    arguments = (
        f"{load_label_table(con, task)}, anchor := '{CUTOFF}', model := '{tiny_checkpoint}', head := 'none', "
        f"cells := {CELL_COUNT}, local_cells := {CELL_COUNT}"
    )

    def run_query(sql_template, row_index):
        return con.execute(sql_template.format(f"{arguments}, {build_rows_argument([row_index])}")).fetchall()

    return run_query


def sample_official_context(sampler, row_index):
    cutoff_seconds = int(np.datetime64(CUTOFF, "s").astype(int))
    batch = sampler.sample_contexts([row_index], CELL_COUNT, local_cells=CELL_COUNT, cutoff_seconds=cutoff_seconds)
    return {name: values[0][~batch["is_padding"][0]] for name, values in batch.items()}


def decode_embeddings(vectors, strings):
    """Return the nearest of `strings` to each vector."""
    return [strings[index] for index in (np.asarray(vectors) @ embed_texts(strings).T).argmax(1)]


def count_rows(strings, rows, names, types, values, texts, masked):
    """Return the multiset of rows, each as a set of cells. The random value of an identifier cell is omitted."""
    cells_by_row = {}
    cells = zip(
        rows, decode_embeddings(names, strings), types, values, decode_embeddings(texts, strings), masked, strict=True
    )
    for row, name, cell_type, value, text, is_masked in cells:
        content = None
        if not is_masked and not name.startswith("identifier"):
            content = text if cell_type == CellType.TEXT else round(value, 6)
        cells_by_row.setdefault(row, set()).add((name, cell_type, content))
    return Counter(map(frozenset, cells_by_row.values()))


@pytest.mark.parametrize("row_index", [0, 3])
def test_cells_equal_the_official_cells(query_test_row, official_sampler, encoded_batches, row_index):
    query_test_row("FROM rt_predict({})", row_index)
    (cells,) = encoded_batches
    context = sample_official_context(official_sampler, row_index)
    is_datetime = context["sem_types"][:, None] == CellType.DATETIME.value
    expected = count_rows(
        official_sampler.strings,
        rows=context["node_idxs"].tolist(),
        names=context["col_name_values"].float(),
        types=context["sem_types"].tolist(),
        values=torch.where(is_datetime, context["datetime_values"], context["number_values"])[:, 0].tolist(),
        texts=context["text_values"].float(),
        masked=context["is_targets"].tolist(),
    )
    actual = count_rows(
        official_sampler.strings,
        rows=cells.row.tolist(),
        names=cells.names[cells.column],
        types=cells.type.tolist(),
        values=cells.value[:, 0].tolist(),
        texts=cells.texts[cells.text],
        masked=cells.masked.tolist(),
    )
    assert actual == expected
    assert actual.total() == 2 + 6 + 5 + 14 + 6 + 12 + 1  # the region with no name has no cells
    assert any(name == IDENTIFIER_NAME for row in actual for name, _, _ in row)


def test_prediction_equals_the_official_pipeline(
    con, query_test_row, official_sampler, encoded_batches, tiny_checkpoint
):
    from rt.model import RelationalTransformer

    ((median,),) = query_test_row("SELECT median FROM rt_predict({})", 1)
    (cells,) = encoded_batches
    context = sample_official_context(official_sampler, 1)

    # Identifier cells hold random values, so duckrt's values are copied to the official context by row index.
    identifier_keys = query_test_row("SELECT source_key::INT FROM rt_context({}) WHERE source_column = 'identifier'", 1)
    is_identifier = np.array(decode_embeddings(cells.names[cells.column], official_sampler.strings)) == IDENTIFIER_NAME
    identifier_values = dict(
        zip((key for (key,) in identifier_keys), cells.value[is_identifier, 0].tolist(), strict=True)
    )
    for cell_index, name in enumerate(decode_embeddings(context["col_name_values"].float(), official_sampler.strings)):
        if name == IDENTIFIER_NAME:
            _, _, row_index = official_sampler.locate_node(int(context["node_idxs"][cell_index]))
            context["number_values"][cell_index] = identifier_values[row_index]

    batch = {name: (x.float() if x.is_floating_point() else x)[None] for name, x in context.items()}
    official_model = RelationalTransformer.from_pretrained(tiny_checkpoint).float()
    with torch.no_grad():
        (expected_score,) = official_model.predict(batch, [CELL_COUNT], "cpu", None)[CELL_COUNT].tolist()
    moments_sql = "SELECT avg(spend), stddev(spend) FROM spending WHERE row_key LIKE 'train%'"
    ((mean, deviation),) = con.sql(moments_sql).fetchall()
    assert median > 0
    assert (median - mean) / deviation == pytest.approx(expected_score, abs=1e-4)


@pytest.mark.parametrize("row_index", [0, 1, 4])
def test_tier_0_equals_the_official_rows_when_no_limit_applies(query_test_row, official_sampler, row_index):
    context = sample_official_context(official_sampler, row_index)
    nodes = context["node_idxs"][context["seed_node_idxs"] == context["node_idxs"][0]].tolist()
    expected = {
        (table, str(index) if split == "Db" else f"{split.lower()} {index}")
        for table, split, index in map(official_sampler.locate_node, nodes)
    }
    sql_template = "SELECT source_table, source_key FROM rt_context({}) WHERE tier = 0"
    assert set(query_test_row(sql_template, row_index)) == expected
