import threading
import time
from contextlib import closing, contextmanager

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duckrt.common.compute_once import OnceCache, once_property
from duckrt.common.parallel import map_parallel, run_parallel
from duckrt.common.sql_settings import apply_settings
from duckrt.common.workspace import MAX_SINGLE_THREADED_ROWS, CallCancelledError, Workspace
from tests.integration.rtj.test_long_calls import wait_until

TIMEOUT_SECONDS = 20
ENDLESS_SQL = "SELECT count(*) FROM range(1000000000000) _(i) WHERE hash(i) >= i * 0"

# A leaf is a task that sleeps for that many tenths of a millisecond, or fails if it is negative. A list is a map.
task_trees = st.recursive(st.integers(-1, 12), lambda children: st.lists(children, max_size=4), max_leaves=20)


@contextmanager
def open_workspace(thread_count, memory_limit="8GB"):
    with closing(Workspace(thread_count, memory_limit)) as workspace, workspace.scheduler.activate():
        yield workspace


def transfer_many_rows(workspace):
    workspace.create_table("flags", "SELECT true LIMIT 0")
    workspace.append_rows("flags", pa.table({"flag": pa.repeat(True, MAX_SINGLE_THREADED_ROWS + 1)}))
    workspace.flush()


def run_task_tree(workspace, tree):
    """Return the result or the error, the notices, and the highest number of concurrent leaves."""
    running_paths = set()
    running_counts = [0]

    def run_node(path, node):
        workspace.add_notice(f"start {path}")
        if isinstance(node, list):
            result = map_parallel(lambda child: run_node((*path, child[0]), child[1]), enumerate(node))
        else:
            running_paths.add(path)
            running_counts.append(len(running_paths))
            time.sleep(max(node, 0) / 10_000)
            running_paths.remove(path)
            if node < 0:
                raise ValueError(path)
            result = workspace.allocate_table_name("leaf")
        workspace.add_notice(f"end {path}")
        return result

    try:
        result = run_node((), tree)
    except ValueError as error:
        result = error.args
    return result, workspace.notices, max(running_counts)


@pytest.mark.slow
@settings(max_examples=15, derandomize=True, deadline=None)
@given(task_trees, st.integers(2, 5))
def test_nested_maps_match_one_thread_within_the_budget(tree, thread_count):
    with open_workspace(1) as workspace:
        expected_result, expected_notices, _ = run_task_tree(workspace, tree)
    with open_workspace(thread_count) as workspace:
        result, notices, max_running_count = run_task_tree(workspace, tree)
        assert workspace.scheduler.count_busy_slots() == 1
    assert (result, notices) == (expected_result, expected_notices)
    assert max_running_count <= thread_count


def test_generator_of_items_keeps_the_order_of_its_notices_and_its_error():
    def iter_items():
        for index in range(2):
            workspace.add_notice(f"produced {index}")
            yield index
        raise ValueError

    with open_workspace(2) as workspace, pytest.raises(ValueError):
        map_parallel(lambda index: workspace.add_notice(f"mapped {index}"), iter_items())
    assert workspace.notices == ["produced 0", "mapped 0", "produced 1", "mapped 1"]


def test_nested_map_uses_the_slot_of_a_waiting_thread():
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    with open_workspace(2):
        _, indices = run_parallel(lambda: None, lambda: map_parallel(lambda _: barrier.wait(), range(2)))
    assert sorted(indices) == [0, 1]


@pytest.mark.parametrize(("thread_count", "memory_limit"), [(1, "8GB"), (4, "300MB")])
def test_one_slot_starts_no_thread(thread_count, memory_limit):
    with open_workspace(thread_count, memory_limit):
        assert set(map_parallel(lambda _: threading.get_ident(), range(5))) == {threading.get_ident()}


def test_limited_map_leaves_its_slots_to_the_maps_inside():
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)
    running_items = []

    def run_item(item):
        running_items.append(item)
        map_parallel(lambda _: barrier.wait(), range(3))
        return running_items.pop()

    with open_workspace(3):
        assert map_parallel(run_item, range(4), max_running_count=1) == [0, 1, 2, 3]


def test_tasks_have_their_own_inputs_temp_tables_and_settings():
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def read_back(order):
        workspace.create_temp_table("private", "FROM given", given={"value": [order]})
        with apply_settings(workspace.fetch_arrow, {"default_order": order}):
            barrier.wait()
            row = workspace.fetch_row("SELECT value, list_sort([1, 2])[1], current_setting('TimeZone') FROM private")
            barrier.wait()
        return row

    with open_workspace(2) as workspace:
        assert map_parallel(read_back, ["ASC", "DESC"]) == [("ASC", 1, "UTC"), ("DESC", 2, "UTC")]


def test_database_threads_start_only_for_many_rows():
    with open_workspace(4) as workspace:
        assert workspace.fetch_row("SELECT current_setting('threads')") == (1,)
        transfer_many_rows(workspace)
        assert workspace.fetch_row("SELECT current_setting('threads')") == (4,)


def test_database_threads_get_the_slots_that_tasks_leave():
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def fetch_thread_count(_):
        (thread_count,) = workspace.fetch_row("SELECT current_setting('external_threads')")
        barrier.wait()
        return thread_count

    with open_workspace(4) as workspace:
        transfer_many_rows(workspace)
        assert map_parallel(fetch_thread_count, range(3)) == [3, 3, 3]
        assert workspace.fetch_row("SELECT current_setting('external_threads')") == (1,)


def test_running_statement_gets_the_slot_of_a_finished_task():
    def fetch_external_threads():
        with workspace._con.cursor() as cursor:
            return cursor.execute("SELECT current_setting('external_threads')").fetchone()[0]

    def interrupt_once_pool_grows():
        observations.append(wait_until(lambda: fetch_external_threads() == 1))
        workspace.interrupt()

    def finish_during_statement():
        wait_until(lambda: workspace._running_thread_ids)
        observations.append(fetch_external_threads() == 2)
        threading.Thread(target=interrupt_once_pool_grows).start()

    observations = []
    with open_workspace(2) as workspace, pytest.raises(CallCancelledError):
        transfer_many_rows(workspace)
        run_parallel(lambda: workspace.fetch_row(ENDLESS_SQL), finish_during_statement)
    assert observations == [True, True]


def test_interrupt_reaches_every_cursor():
    is_done = threading.Event()

    def interrupt_until_done():
        while not is_done.wait(0.01):
            workspace.interrupt()

    with open_workspace(3) as workspace, pytest.raises(CallCancelledError):
        threading.Thread(target=interrupt_until_done).start()
        try:
            map_parallel(workspace.fetch_row, [ENDLESS_SQL] * 3)
        finally:
            is_done.set()


def test_close_cancels_the_running_statements():
    def close_during_statements():
        wait_until(lambda: len(workspace._running_thread_ids) == 2)
        workspace.close()

    with open_workspace(2) as workspace, pytest.raises(CallCancelledError):
        threading.Thread(target=close_during_statements).start()
        map_parallel(workspace.fetch_row, [ENDLESS_SQL] * 2)


def test_concurrent_appends_lose_no_rows(monkeypatch):
    monkeypatch.setattr("duckrt.common.workspace.MAX_BUFFERED_BYTES", 1000)
    with open_workspace(4) as workspace:
        workspace.create_table("numbers", "FROM range(0)")
        map_parallel(lambda index: workspace.append_rows("numbers", pa.table({"n": [index] * 50})), range(40))
        workspace.flush()
        assert workspace.fetch_row("SELECT count(*), count(DISTINCT range) FROM numbers") == (2000, 40)


def test_shared_caches_compute_once():
    calls = []

    def compute():
        calls.append(None)
        time.sleep(0.005)
        return len(calls)

    class Holder:
        @once_property
        def value(self):
            return compute()

    holder = Holder()
    cache = OnceCache()
    with open_workspace(4):
        assert map_parallel(lambda _: holder.value, range(8)) == [1] * 8
        assert map_parallel(lambda _: cache.get_or_compute("key", compute), range(8)) == [2] * 8
    assert vars(holder) == {"value": 1}
