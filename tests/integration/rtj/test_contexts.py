"""RT-J's context tiers through rt_context: their size limits, their order and point-in-time correctness."""

import gc

import pytest

from duckrt.encoding.rtj import encoder
from duckrt.sampler.rtj.index import SamplerIndex

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("reduced_sampling")]

FORECAST = "'customers', 'count(orders.*) = 0', '2024-03-01', horizon := '30 days'"
QUERIES = {
    "forecast": f"{FORECAST}, rows := 'id <= 4'",
    "fill-in": "'orders', 'qty', rows := 'id IN (3000, 3001)'",
    "fill-in at an anchor": "'orders', 'qty', '2024-03-01', rows := 'id IN (3000, 3001)'",
    "label table": "'spells', 'long', horizon := '20 days', rows := 'id IN (700, 701)'",
}


@pytest.fixture
def fetch_context(shop, tiny_checkpoint):
    shop.execute("""
        CREATE TABLE spells (id INT PRIMARY KEY, customer_id INT REFERENCES customers (id), began TIMESTAMP, long BOOL);
        INSERT INTO spells SELECT id // 4, customer_id, ordered_at, qty > 1 FROM orders WHERE id % 4 = 0;
        SET VARIABLE rt_times = ['spells.began', 'orders.ordered_at'];
    """)

    def run_context(arguments, sql_template="FROM {}"):
        call = f"rt_context({arguments}, model := '{tiny_checkpoint}', head := 'none')"
        return shop.execute(sql_template.format(call)).fetchall()

    return run_context


@pytest.mark.parametrize("cell_count", [256, 2048])
def test_context_has_the_requested_size_with_tiers_in_order(fetch_context, cell_count):
    arguments = f"{FORECAST}, rows := 'id <= 3', cells := {cell_count}, local_cells := 64"
    rows = fetch_context(arguments, "SELECT id, tier FROM {}")
    for customer_id in (1, 2, 3):
        tiers = [tier for key, tier in rows if key == customer_id]
        assert len(tiers) == cell_count
        assert tiers == sorted(tiers)
        assert 2 <= tiers.count(0) < 64


def test_context_reaches_the_maximum_size(con, tiny_checkpoint):
    con.execute("CREATE TABLE wide AS SELECT i AS id, i % 3 AS y FROM range(400) _(i)")
    for index in range(30):
        con.execute(f"ALTER TABLE wide ADD x{index} DECIMAL(9, 2); UPDATE wide SET x{index} = id * {index + 1}")
    arguments = (
        f"'wide', 'y', keys := ['wide.id'], rows := 'id = 0', model := '{tiny_checkpoint}', "
        "head := 'none', cells := 8192"
    )
    # With no links, the random walks reach no peers, so the labeled rows are drawn at random.
    tier_sizes = con.sql(f"SELECT tier, count(*) FROM rt_context({arguments}) GROUP BY 1 ORDER BY 1").fetchall()
    assert tier_sizes == [(0, 31), (2, 8192 - 31)]
    assert len(con.sql(f"FROM rt_predict({arguments})").fetchall()) == 1


def test_width_limits_the_children_of_a_row(con, tiny_checkpoint):
    con.execute("""
        CREATE TABLE hubs AS SELECT i AS id, i AS y FROM range(3) _(i);
        CREATE TABLE spokes AS SELECT i AS id, 0 AS hub, TIMESTAMP '2020-01-01' + to_hours(i) AS t FROM range(5000) _(i)
    """)
    arguments = (
        "'hubs', 'y', '2020-04-01', keys := ['hubs.id', 'spokes.id'], links := ['spokes.hub -> hubs.id'], "
        f"times := ['spokes.t'], rows := 'id = 0', model := '{tiny_checkpoint}', head := 'none', width := 100"
    )
    sql = f"SELECT source_key::INT FROM rt_context({arguments}) WHERE source_column = 't'"
    child_ids = [child_id for (child_id,) in con.sql(sql).fetchall()]
    assert len(set(child_ids)) == len(child_ids) == 100
    max_visible_id = 91 * 24
    assert max(child_ids) <= max_visible_id
    # The sample is uniform over time, not the most recent rows.
    assert 35 <= sum(child_id < max_visible_id / 2 for child_id in child_ids) <= 65


def test_recency_sorts_the_newest_peers_first(fetch_context):
    sql_template = "SELECT source_time FROM {} WHERE tier = 1 AND source_column = 'timestamp' LIMIT 1"
    arguments = f"{FORECAST}, rows := 'id = 2', local_cells := 32"
    assert str(fetch_context(arguments, sql_template)[0][0]) == "2024-01-31 00:00:00"
    assert fetch_context(arguments) != fetch_context(f"{arguments}, recency := false")


@pytest.mark.parametrize("query_type", QUERIES)
def test_cells_are_independent_of_future_rows(shop, fetch_context, encoded_batches, tiny_checkpoint, query_type):
    def capture_cells():
        encoded_batches.clear()
        arguments = f"{QUERIES[query_type]}, model := '{tiny_checkpoint}', head := 'none', cells := 512"
        shop.execute(f"FROM rt_predict({arguments})").fetchall()
        return [(cells.value.tolist(), cells.edges.tolist(), cells.column.tolist()) for cells in encoded_batches]

    shop.execute("ALTER TABLE customers ADD left_at TIMESTAMP")
    shop.execute("UPDATE customers SET left_at = signed_up_at + INTERVAL 100 DAY; SET VARIABLE rt_infer = false")
    ((latest_time, cutoff_time),) = fetch_context(QUERIES[query_type], "SELECT max(source_time), max(as_of) FROM {}")
    assert latest_time <= cutoff_time
    expected = capture_cells()
    shop.execute(f"""
        DELETE FROM orders WHERE ordered_at > '{cutoff_time}';
        UPDATE customers SET left_at = NULL WHERE left_at > '{cutoff_time}';
        DELETE FROM spells WHERE began > '{cutoff_time}';
    """)
    if query_type == "label table":
        shop.execute(f"DELETE FROM spells WHERE began + INTERVAL 20 DAY > '{cutoff_time}' AND id NOT IN (700, 701)")
    assert capture_cells() == expected


@pytest.mark.parametrize("query_type", list(QUERIES)[1:])
def test_context_masks_the_label_of_the_query_row(fetch_context, query_type):
    label_column = "long" if query_type == "label table" else "qty"
    sql_template = f"SELECT value FROM {{}} WHERE source_key = id::VARCHAR AND source_column = '{label_column}'"
    assert fetch_context(QUERIES[query_type], sql_template) == [(None,), (None,)]


def test_context_handles_cycles_self_links_and_many_parents(con, tiny_checkpoint):
    links = ", ".join(f"'staff.m{index} -> staff.id'" for index in range(7))
    managers = ", ".join(f"(i + {index + 1}) % 20 AS m{index}" for index in range(7))
    con.execute(f"CREATE TABLE staff AS SELECT i AS id, i AS age, i * 2 AS pay, {managers} FROM range(20) _(i)")
    arguments = (
        f"'staff', 'pay', keys := ['staff.id'], links := [{links}], rows := 'id = 0', model := '{tiny_checkpoint}'"
    )
    ages = con.sql(f"SELECT value::INT FROM rt_context({arguments}) WHERE source_column = 'age'").fetchall()
    assert sorted(ages) == [(age,) for age in range(20)]
    assert len(con.sql(f"FROM rt_predict({arguments})").fetchall()) == 1


def test_batches_share_one_index_and_a_backfill_drops_earlier_ones(shop, tiny_checkpoint, monkeypatch):
    table_counts = []
    initialize = SamplerIndex.__init__

    def count_network_tables(index, graph, *arguments):
        gc.collect()
        initialize(index, graph, *arguments)
        sql = "SELECT count(*) FROM duckdb_tables() WHERE starts_with(table_name, 'network')"
        table_counts.extend(graph.workspace.fetch_row(sql))

    monkeypatch.setattr(SamplerIndex, "__init__", count_network_tables)
    monkeypatch.setattr(encoder, "MAX_BATCH_CELLS", 256)
    anchors = "['2024-01-01', '2024-02-01', '2024-03-01', '2024-04-01']"
    shop.execute(f"""FROM rt_predict(
        'customers', 'count(orders.*) = 0', {anchors}, horizon := '30 days', rows := 'id <= 2',
        model := '{tiny_checkpoint}', head := 'none', cells := 256
    )""").fetchall()
    assert len(table_counts) == 4
    assert max(table_counts) <= 2
