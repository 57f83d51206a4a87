"""Counts all the known labels of each category in SQL, so that memory grows only with the number of categories."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from duckrt.features.feature_sql import build_expression_sql
from duckrt.features.specs import FeatureSource, FeatureSpec
from duckrt.features.text_encoders import FOLD_COUNT, LabelCounts, TargetEncoder, compute_cosine
from duckrt.graph.nodes import Graph, get_node_table_name, to_float_array, to_int_array
from duckrt.graph.query_rows import VisibilityRules, build_bucketed_sql
from duckrt.schema.availability import build_masked_sql
from duckrt.tasks.label_tables import MAX_LABEL_MAGNITUDE
from duckrt.tasks.task import TrainingSplit

MIN_ROWS_PER_CATEGORY = 300  # with more on average, the sample estimates the effects well enough
MIN_Z_SCORE = 1.0  # of the correlation between a category's out-of-fold encodings and the targets
LABEL_BUCKET_COUNT = 64  # numeric labels are counted in quantile buckets


def needs_all_labels(spec: FeatureSpec, encoder: TargetEncoder, out_of_fold: np.ndarray, targets: np.ndarray) -> bool:
    """Whether `spec` is a category that predicts `targets` [rows, outputs], and has too few rows for each value."""
    is_own_category = spec.source == FeatureSource.OWN and not encoder.splits_words
    is_wide = len(encoder.vocabulary) * MIN_ROWS_PER_CATEGORY > len(targets)
    z_score = compute_cosine(out_of_fold, targets) * np.sqrt(targets.size)
    return bool(is_own_category and is_wide and z_score > MIN_Z_SCORE)


def count_labels_by_category(
    graph: Graph, split: TrainingSplit, spec: FeatureSpec, targets: np.ndarray, split_orphans: bool
) -> LabelCounts:
    """Count the labels of `split.label_pool` by the value of `spec`, which is a column of the row or of an ancestor.

    `targets` [train rows, outputs] encodes `split.labels`, and has one output unless they are classes. A row's fold is
    that of its ancestor. Rows with no ancestor share a fold, unless `split_orphans` is set.
    """
    assert split.label_pool
    rows_sql = _build_rows_sql(graph, split.visibility, split.label_pool.sql, spec, split_orphans)
    if targets.shape[1] == 1:
        boundaries = _find_bucket_boundaries(to_float_array(split.labels))
        sample_groups = pa.chunked_array([np.searchsorted(boundaries, to_float_array(split.labels))])
        rows_sql = (
            f"SELECT category, fold, bucket::BIGINT AS label FROM ({build_bucketed_sql(rows_sql, 'label', boundaries)})"
        )
    else:
        sample_groups = split.labels
    rows = graph.workspace.fetch_arrow(
        f"SELECT category, fold, label, count(*) AS label_count FROM ({rows_sql}) GROUP BY ALL ORDER BY ALL"
    )

    groups = pc.dictionary_encode(sample_groups.combine_chunks())
    sample_indices = groups.indices.to_numpy()  # [train rows]
    membership = sparse.csr_array((np.ones(len(targets)), (sample_indices, np.arange(len(targets)))))
    group_targets = membership @ targets / membership.sum(1)[:, None]  # [groups, outputs]
    rows = rows.filter(pc.is_in(rows["label"], groups.dictionary))  # a class outside the sample has no target
    group_indices = to_int_array(pc.index_in(rows["label"], groups.dictionary))
    counts = sparse.csr_array(
        (to_float_array(rows["label_count"]), (np.arange(len(rows)), group_indices)), (len(rows), len(group_targets))
    )
    # The pool's mean differs from that of a sample that favours recent labels or a rare class.
    group_targets -= counts.sum(0) @ group_targets / counts.sum()
    return LabelCounts(rows["category"], to_int_array(rows["fold"]), counts, group_targets)


def _find_bucket_boundaries(labels: np.ndarray) -> np.ndarray:
    """Each boundary lies midway between two distinct `labels`, so that rounding it in SQL moves none of them."""
    distinct = np.unique(labels)
    indices = np.arange(len(distinct) - 1)
    if len(distinct) > LABEL_BUCKET_COUNT:
        quantiles = np.quantile(labels, np.arange(LABEL_BUCKET_COUNT) / LABEL_BUCKET_COUNT, method="lower")
        indices = np.intersect1d(indices, np.searchsorted(distinct, quantiles))
    return np.append((distinct[indices] + distinct[indices + 1]) / 2, MAX_LABEL_MAGNITUDE)


def _build_rows_sql(
    graph: Graph, visibility: VisibilityRules, labels_sql: str, spec: FeatureSpec, split_orphans: bool
) -> str:
    """Select (category, fold, label), with each category as it stood at the cutoff time of the label's row."""
    assert spec.expression
    cutoff_sql = f"(e.time - {visibility.parent_time_tolerance or 0})"
    alias = "r"
    from_sql = f"({labels_sql}) e JOIN {get_node_table_name(graph.target_table)} r ON r.id = e.row"
    for link_index in spec.path.parent_links:
        link = graph.schema.links[link_index]
        parent = f"parent_{link_index}"
        from_sql += f" LEFT JOIN {get_node_table_name(link.parent)} {parent} ON {parent}.id = {alias}.{link.field}"
        from_sql += f" AND {visibility.build_parent_visible_at_sql(link.parent, parent)} <= {cutoff_sql}"
        alias = parent
    value_sql = build_expression_sql(graph.schema, spec.expression, alias)
    category_sql = build_masked_sql(spec.expression.get_column(graph.schema), alias, value_sql, cutoff_sql)
    group_sql = f"coalesce({alias}.id, {'e.row' if split_orphans else FOLD_COUNT - 1})"
    return f"SELECT {category_sql} AS category, {group_sql} % {FOLD_COUNT} AS fold, e.label FROM {from_sql}"
