"""Copies a call's workspace into Python rows, as input for reference implementations."""

from dataclasses import dataclass

from duckrt.encoding.extractor import FeatureExtractor
from duckrt.graph.nodes import Graph, get_node_table_name
from duckrt.graph.query_rows import QueryRows, VisibilityRules
from duckrt.pipeline.database import prepare_database
from duckrt.pipeline.task_factory import create_task
from duckrt.pipeline.transformer import build_encoding_context
from duckrt.sampler.builtin import LABEL_TABLE_INDEX, RANDOM_GROUP_COUNT

MAX_QUERY_ROWS = 150


@dataclass
class WorkspaceSnapshot:
    graph: Graph  # can be queried only until the call returns
    visibility: VisibilityRules
    extractor: FeatureExtractor  # fitted on all labels
    query_rows: QueryRows  # evenly spaced training rows
    rows: dict  # table index or LABEL_TABLE_INDEX -> rows as dicts; a node table's are in id order


def take_snapshot(execution):
    database = prepare_database(execution)
    workspace = database.workspace
    anchors = database.query.anchors
    task = create_task(database, anchors[0] if anchors else None)
    labels = task.load_labels()
    available_times = labels.train_table.available_times
    cutoff_time = max([int(available_times.max()), *anchors])
    split = task.build_training_split(labels, len(available_times), cutoff_time, None)
    context = build_encoding_context(database, database.query, labels.visibility)
    extractor, _ = FeatureExtractor.fit(context, split, is_binary=False)

    rows = {
        table.index: workspace.fetch_arrow(f"FROM {get_node_table_name(table)} ORDER BY id").to_pylist()
        for table in database.schema.tables
    }
    rows[LABEL_TABLE_INDEX] = workspace.fetch_arrow(
        f"SELECT *, hash(row_hash, 0) % {RANDOM_GROUP_COUNT} AS random_group FROM {labels.visibility.label_table}"
    ).to_pylist()
    query_rows = split.train_rows[:: len(split.train_rows) // MAX_QUERY_ROWS + 1]
    return WorkspaceSnapshot(database.graph, labels.visibility, extractor, query_rows, rows)
