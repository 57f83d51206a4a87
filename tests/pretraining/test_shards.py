"""A shard is cached only if mining completes, so a failed run resumes to the same examples."""

import os
import signal
import threading
import time

import pytest

from duckrt.common.errors import DuckrtError
from duckrt.pretraining import examples, examples_function, mining, shards
from duckrt.pretraining.config import TrainingConfig
from duckrt.pretraining.mining import MinedQuery
from duckrt.pretraining.shards import Shard, ShardKind, write_missing_shards
from duckrt.runtime import service

pytestmark = pytest.mark.slow

SHARD = Shard(ShardKind.SYNTHETIC, 0)


def mine_shard(directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mining, "TARGETS_PER_FORECAST", 1)
        patch.setattr(examples, "MIN_SPLITS_PER_CALL", 1)
        write_missing_shards([SHARD], directory, TrainingConfig(questions=1), "base", thread_count=1)
    return (directory / SHARD.name).read_bytes()


@pytest.fixture(scope="module")
def expected_shard(tmp_path_factory):
    contents = mine_shard(tmp_path_factory.mktemp("shards"))
    assert contents
    return contents


def interrupt_worker(patch):
    def wait_for_cancellation(database):
        os.kill(os.getpid(), signal.SIGINT)
        for _ in range(1000):
            database.workspace.check_cancelled()
            time.sleep(0.01)

    patch.setattr(examples_function, "build_examples", wait_for_cancellation)


def interrupt_planner(patch):
    patch.setattr(service, "build_call_plan", lambda *arguments: signal.raise_signal(signal.SIGINT))


def interrupt_source_query(patch):
    def run_long_query(con, source, rng):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        con.execute("SELECT sum(hash(range)) FROM range(20_000_000_000)")

    patch.setattr(shards, "mine_query", run_long_query)


def exhaust_workspace_memory(patch):
    def exceed_memory_limit(database):
        database.workspace.fetch_arrow("SET memory_limit = '20MB'")
        database.workspace.fetch_arrow("SELECT list(range) FROM range(50_000_000)")

    patch.setattr(examples_function, "build_examples", exceed_memory_limit)


def exhaust_python_memory(patch):
    def raise_memory_error(database):
        raise MemoryError

    patch.setattr(examples_function, "build_examples", raise_memory_error)


@pytest.mark.parametrize(
    ("inject_failure", "expected_error", "expected_message"),
    [
        (interrupt_worker, KeyboardInterrupt, None),
        (interrupt_planner, KeyboardInterrupt, None),
        (interrupt_source_query, KeyboardInterrupt, None),
        (exhaust_workspace_memory, DuckrtError, "memory_limit"),
        (exhaust_python_memory, DuckrtError, "MemoryError"),
    ],
)
def test_write_missing_shards_stops_on_failure_and_resumes_exactly(
    inject_failure, expected_error, expected_message, expected_shard, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(expected_error, match=expected_message):
        inject_failure(patch)
        mine_shard(tmp_path)
    assert not list(tmp_path.iterdir())
    assert mine_shard(tmp_path) == expected_shard


def test_write_missing_shards_skips_a_query_that_the_planner_rejects(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "mine_query", lambda *arguments: MinedQuery("no_such_table", "id", None, {}))
    assert mine_shard(tmp_path) == b""


def test_write_missing_shards_skips_a_query_that_the_data_does_not_support(tmp_path, monkeypatch):
    def reject_query(database):
        raise DuckrtError("The horizon is too long.")

    monkeypatch.setattr(examples_function, "build_examples", reject_query)
    assert mine_shard(tmp_path) == b""
