"""Compares labeled rows with unlabeled rows, to detect cells that are written together with the label.

Such a column has a few initial values, such as NULL, 0 or 'pending', in the unlabeled rows, and other values in every
past period of labeled rows. All stored unlabeled rows are compared, so the rows that a call selects have no effect.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from duckrt.common.association import compute_explained_variance, encode_bins, encode_targets
from duckrt.common.parallel import flat_map_parallel
from duckrt.common.sql_text import join_with_commas
from duckrt.leakage.findings import LeakFinding
from duckrt.leakage.sampling import build_numeric_value_sql, fetch_column_values
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.raw_tables import RawTables, build_join_condition_sql, build_visible_at_sql
from duckrt.schema.types import DATETIME_FAMILIES, NUMERIC_FAMILIES

SAMPLE_TABLE = "sampled_rows"

# The labeled and the unlabeled sample each consist of evenly spaced blocks of consecutive rows.
BLOCK_COUNT = 16
BLOCK_SIZE = 250
MIN_LABELED_ROWS = 20
MIN_UNLABELED_ROWS = 8  # with fewer, a column must be a strong predictor
RECENT_TIME_QUANTILE = 0.9  # of the labeled rows' times
MIN_RECENT_FRACTION = 0.25  # of the unlabeled rows
MIN_DISTINCT_PARENT_FRACTION = 0.5  # below this, the unlabeled rows may be the children of a few new parents

MAX_INITIAL_VALUES = 6
MIN_INITIAL_VALUE_FRACTION = 0.02  # of the unlabeled rows
MAX_UPDATE_RATE_RATIO = 0.1  # of the unlabeled rows' update rate to the labeled rows'
MIN_UNSEEN_UPDATE_RATE = 0.95  # from this rate, the initial values count as absent from the labeled rows
MIN_EXPECTED_UPDATE_COUNT = 8  # for the absence of updates in a group of rows to be significant
MAX_CATEGORY_FREQUENCY_RATIO = 0.1  # of an initial category's frequency to a typical one's, in the labeled rows
MAX_STATUS_VALUES = 12  # a column with more distinct values may have new ones in any row
MIN_ROWS_PER_INITIAL_VALUE = 2  # on average, in a column with more than MAX_STATUS_VALUES

# Fractions of the label's variance that a column explains
MIN_EXPLAINED_VARIANCE = 0.02
STRONG_EXPLAINED_VARIANCE = 0.4
NEAR_TOTAL_EXPLAINED_VARIANCE = 0.85


@dataclass(frozen=True)
class LabelSource:
    """A table whose raw rows have the column `label`."""

    table: Table
    label_sql: str  # reads the column `label`, and is NULL where that holds no valid label
    is_label_numeric: bool
    has_known_at: bool  # a row whose `known_at` is NULL is then unlabeled
    is_cut_at_creation: bool  # each row reads the database as of its own time, so not its children or masked cells


@dataclass
class _LabelSample:
    """Rows in time order. Each array is (row_count,) unless a comment says otherwise."""

    is_labeled: np.ndarray
    is_recent: np.ndarray  # unlabeled and later than most labeled rows; all false if too few rows are
    targets: np.ndarray  # (labeled_count, output_count) the encoded labels, minus their mean in each period


def find_columns_written_with_label(schema: Schema, raw_tables: RawTables, source: LabelSource) -> list[LeakFinding]:
    """Check the columns of `source.table` and of its parents, and the child rows that its rows can read."""
    sample = _create_sample(schema, raw_tables, source)
    if sample is None:
        return []

    def check_table(checked_table: Table, from_sql: str, row_count_sql: str | None) -> list[LeakFinding]:
        value_sqls = _build_value_sqls(schema, source, checked_table) | ({None: row_count_sql} if row_count_sql else {})
        arrays, _ = fetch_column_values(
            raw_tables, {}, f"FROM {from_sql} GROUP BY rank ORDER BY rank", *value_sqls.values(), "rank"
        )
        findings = []
        for column, values in zip(value_sqls, arrays, strict=False):
            if any(_is_written_with_label(sample, column, values, is_recent) for is_recent in (True, False)):
                content = "values" if column else "rows"
                reason = f"has {content} for labeled {source.table.name} rows that the unlabeled ones lack"
                findings.append(LeakFinding(checked_table, column, reason))
        return findings

    compared_tables = _iter_compared_tables(schema, raw_tables, source, sample)
    findings = flat_map_parallel(lambda compared: check_table(*compared), compared_tables)
    raw_tables.workspace.drop_table(SAMPLE_TABLE)
    return findings


def _create_sample(schema: Schema, raw_tables: RawTables, source: LabelSource) -> _LabelSample | None:
    """Create SAMPLE_TABLE. Returns None if there are too few labeled rows, or no unlabeled ones."""
    table = source.table
    workspace = raw_tables.workspace
    rows_sql = raw_tables.build_visible_rows_sql(table)
    is_labeled_sql = f"({source.label_sql}) IS NOT NULL" + (" AND known_at IS NOT NULL" if source.has_known_at else "")
    counts_sql = f"SELECT count(*) FILTER ({is_labeled_sql}), count(*) FROM {rows_sql} r"
    labeled_count, row_count = workspace.fetch_row(counts_sql)
    if labeled_count == row_count or labeled_count < MIN_LABELED_ROWS:
        return None

    time_sql = f"{build_visible_at_sql(table.time_column, 'r')}::DOUBLE" if table.time_column else "0::DOUBLE"
    hashed_fields = [f"r.{column.field}" for column in table.key_columns or schema.get_value_columns(table)]
    positions_sql = (
        f"SELECT source_row, {is_labeled_sql} AS is_labeled, {time_sql} AS row_time, "
        f"hash({join_with_commas([*hashed_fields, '0'])}) AS row_hash, "
        f"row_number() OVER (PARTITION BY is_labeled ORDER BY row_time DESC, row_hash, label) - 1 AS position "
        f"FROM {rows_sql} r"
    )
    stride_sql = f"greatest(if(is_labeled, {labeled_count}, {row_count - labeled_count}) // {BLOCK_COUNT}, 1)"
    workspace.create_table(
        SAMPLE_TABLE,
        f"SELECT row_number() OVER (ORDER BY is_labeled, position DESC) AS rank, * FROM {rows_sql} "
        f"JOIN (FROM ({positions_sql}) WHERE position % {stride_sql} < {BLOCK_SIZE}) USING (source_row)",
    )
    label_sql = source.label_sql if source.is_label_numeric else f"(hash({source.label_sql}) >> 12)::DOUBLE"
    rows = workspace.fetch_arrays(f"SELECT is_labeled, row_time, {label_sql} label FROM {SAMPLE_TABLE} ORDER BY rank")
    is_labeled = rows["is_labeled"]
    is_recent = ~is_labeled & (rows["row_time"] > np.nanquantile(rows["row_time"][is_labeled], RECENT_TIME_QUANTILE))
    is_recent &= is_recent.sum() >= MIN_RECENT_FRACTION * (~is_labeled).sum()

    # Centering within periods removes what a column shares with the label only through time, as a year does.
    targets = encode_targets(rows["label"][is_labeled], source.is_label_numeric)
    periods = np.array_split(targets, min(BLOCK_COUNT, len(targets) // MIN_LABELED_ROWS))
    return _LabelSample(is_labeled, is_recent, np.concatenate([period - period.mean(0) for period in periods]))


def _iter_compared_tables(
    schema: Schema, raw_tables: RawTables, source: LabelSource, sample: _LabelSample
) -> Iterator[tuple[Table, str, str | None]]:
    """Yield each table, a FROM clause that joins it as `r` to the sample, and for a child, SQL that counts its rows."""
    yield source.table, f"{SAMPLE_TABLE} r", None
    min_parent_count = max(MIN_UNLABELED_ROWS, MIN_DISTINCT_PARENT_FRACTION * (~sample.is_labeled).sum())
    for link in schema.links:
        if link.is_list or link.child is link.parent or link.parent.derived_from:
            continue
        field = link.columns[-1].field
        count_sql = f"SELECT count(DISTINCT {field}) FROM {SAMPLE_TABLE} WHERE NOT is_labeled"
        if link.child is source.table and raw_tables.workspace.fetch_row(count_sql)[0] >= min_parent_count:
            join_sql = (
                f"{raw_tables.build_visible_rows_sql(link.parent)} r ON {build_join_condition_sql(link, 's', 'r')}"
            )
            yield link.parent, f"{SAMPLE_TABLE} s LEFT JOIN {join_sql}", None
        elif link.parent is source.table and not source.is_cut_at_creation:
            join_sql = (
                f"{raw_tables.build_visible_rows_sql(link.child)} r ON {build_join_condition_sql(link, 'r', 's')}"
            )
            yield link.child, f"{SAMPLE_TABLE} s LEFT JOIN {join_sql}", f"count(r.{field})"


def _build_value_sqls(schema: Schema, source: LabelSource, table: Table) -> dict[Column | None, str]:
    """Aggregate each unmasked column of the alias `r`. For a date or a foreign key, only its presence is compared."""
    foreign_keys = [link.columns[0] for link in schema.get_links_from(table) if len(link.columns) == 1]
    value_sqls: dict[Column | None, str] = {}
    for column in [*schema.get_value_columns(table), *foreign_keys]:
        is_date = column.family in DATETIME_FAMILIES
        if source.is_cut_at_creation and (is_date or column.available_at):
            continue
        value_sql = build_numeric_value_sql(column, "r")
        if is_date or column in foreign_keys:
            value_sql = f"CASE WHEN r.{column.field} IS NOT NULL THEN 1 END"
        value_sqls[column] = f"min({value_sql})::DOUBLE"
    return value_sqls


def _find_initial_values(labeled: np.ndarray, unlabeled: np.ndarray) -> np.ndarray:
    """Return the most frequent of `unlabeled` that are less frequent in `labeled`. NULL is encoded as -inf."""
    values, counts = np.unique(unlabeled, return_counts=True)
    top_indices = np.argsort(-counts, kind="stable")[:MAX_INITIAL_VALUES]
    fractions = counts[top_indices] / len(unlabeled)
    labeled_fractions = (labeled == values[top_indices, None]).mean(1)
    return values[top_indices[(fractions >= MIN_INITIAL_VALUE_FRACTION) & (fractions > labeled_fractions)]]


def _has_updates_in_every_period(is_updated: np.ndarray, unlabeled_count: int, may_lag: bool) -> bool:
    """Test that no past group of consecutive rows resembles the unlabeled rows, as one with no holiday would.

    If `may_lag`, the cell may be written some time after the label, so the latest labeled rows are ignored.
    """
    period_size = max(min(unlabeled_count, BLOCK_SIZE), MIN_EXPECTED_UPDATE_COUNT / is_updated.mean())
    if may_lag:
        is_updated = np.trim_zeros(is_updated, "b")
    is_updated = np.trim_zeros(is_updated, "f")  # the column may have been added later
    return all(period.any() for period in np.array_split(is_updated, max(len(is_updated) // period_size, 1)))


def _may_be_ordinary_values(
    labeled: np.ndarray, initial_values: np.ndarray, unlabeled_count: int, is_category: bool
) -> bool:
    """Test whether `initial_values` may be rare in `labeled` by chance, as each value of a high-cardinality column is.

    They were selected from the unlabeled rows, so covering a few of those rows is no evidence. NULL is encoded as -inf.
    """
    if np.isinf(initial_values).all():
        return False
    values, counts = np.unique(labeled, return_counts=True)
    if len(values) > MAX_STATUS_VALUES and unlabeled_count < MIN_ROWS_PER_INITIAL_VALUE * len(initial_values):
        return True
    initial_count = counts[np.isin(values, initial_values)].max(initial=0)
    if unlabeled_count < MIN_UNLABELED_ROWS:
        return bool(initial_count > 0)
    return is_category and bool(initial_count > MAX_CATEGORY_FREQUENCY_RATIO * np.average(counts, weights=counts))


def _is_written_with_label(sample: _LabelSample, column: Column | None, values: np.ndarray, is_recent: bool) -> bool:
    """Compare with all unlabeled rows, or if `is_recent` with the newest, as old ones may lack a label by accident."""
    labeled = values[sample.is_labeled]
    unlabeled = values[sample.is_recent if is_recent else ~sample.is_labeled]
    if not len(unlabeled):
        return False
    labeled_keys = np.where(np.isnan(labeled), -np.inf, labeled)
    unlabeled_keys = np.where(np.isnan(unlabeled), -np.inf, unlabeled)
    initial_values = _find_initial_values(labeled_keys, unlabeled_keys)
    is_updated = ~np.isin(labeled_keys, initial_values)
    update_rate = is_updated.mean()
    if (~np.isin(unlabeled_keys, initial_values)).mean() >= MAX_UPDATE_RATE_RATIO * update_rate:
        return False

    # NULL, or one of false, 0 and a negative sentinel
    is_placeholder = bool((initial_values <= 0).all() and np.isfinite(initial_values).sum() <= 1)
    is_number = column is None or column.family in NUMERIC_FAMILIES
    is_unseen = update_rate >= MIN_UNSEEN_UPDATE_RATE
    if not is_unseen and update_rate * len(unlabeled) < MIN_EXPECTED_UPDATE_COUNT:
        return False
    is_category = not is_number and not is_placeholder
    if is_unseen and _may_be_ordinary_values(labeled_keys, initial_values, len(unlabeled), is_category):
        return False
    if is_placeholder and is_unseen and len(unlabeled) >= MIN_UNLABELED_ROWS:
        return True  # a fit would have no example of these rows, and the column cannot distinguish among them
    if not _has_updates_in_every_period(is_updated, len(unlabeled), is_placeholder):
        return False

    groupings = (encode_bins(labeled, is_number), is_updated.astype(int))
    explained_variance = max(compute_explained_variance(codes, sample.targets) for codes in groupings)
    if is_number and not is_placeholder:
        # The model can interpolate or extrapolate to new values of a quantity, such as a larger size.
        is_interior = np.nanmin(labeled) < initial_values.max() < np.nanmax(labeled)
        return (is_interior or len(initial_values) == 1) and explained_variance >= NEAR_TOTAL_EXPLAINED_VARIANCE
    if len(unlabeled) < MIN_UNLABELED_ROWS:
        return explained_variance >= STRONG_EXPLAINED_VARIANCE
    if is_unseen or (is_recent and len(initial_values) == 1):
        return explained_variance >= MIN_EXPLAINED_VARIANCE
    # The label may be missing because of this column, which is then a valid feature.
    return explained_variance >= (STRONG_EXPLAINED_VARIANCE if is_placeholder else NEAR_TOTAL_EXPLAINED_VARIANCE)
