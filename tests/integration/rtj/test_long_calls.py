"""Progress bars, interrupts, thread limits and cleanup of long-running calls."""

import io
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest
import torch

from duckrt.common import progress
from duckrt.functions import predict
from duckrt.heads.backbone import Backbone
from duckrt.runtime import call
from duckrt.runtime.pausable_workspace import PausableWorkspace

pytestmark = pytest.mark.slow

CHURN_SQL = "FROM rt_predict('customers', 'count(orders.*) = 0', horizon := '30 days', head := 'none'{})"
UNBOUNDED_SQL = "SELECT sum(hash(i)) FROM range(1000000000000) _(i)"
INTERRUPT_ERRORS = (duckdb.Error, RuntimeError, KeyboardInterrupt)


def wait_until(condition, timeout_seconds=10):
    deadline = time.monotonic() + timeout_seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.fixture
def recorded_calls(monkeypatch):
    """Each call, with its spill directory."""
    calls = []
    initialize = call.RunningCall.__init__

    def record_call(running_call, *arguments):
        initialize(running_call, *arguments)
        calls.append((running_call, running_call.workspace.spill_directory))

    monkeypatch.setattr(call.RunningCall, "__init__", record_call)
    return calls


def block_in_sql(workspace):
    workspace.fetch_arrow(UNBOUNDED_SQL)


def block_in_python(workspace):
    while True:
        workspace.check_cancelled()
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("block", "method"), [(block_in_sql, "interrupt"), (block_in_python, "interrupt"), (block_in_sql, "ctrl-c")]
)
def test_interrupted_call_returns_pauses_and_cleans_up(shop, recorded_calls, monkeypatch, block, method):
    interrupt_times = []

    def send_interrupt():
        interrupt_times.append(time.monotonic())
        if method == "interrupt":
            shop.interrupt()
        else:
            signal.raise_signal(signal.SIGINT)

    def run_until_interrupted(execution):
        threading.Timer(0.3, send_interrupt).start()
        block(execution.workspace)

    monkeypatch.setattr(predict, "run_predict", run_until_interrupted)
    monkeypatch.setattr(call, "CANCEL_TIMEOUT_SECONDS", 1)
    with pytest.raises(INTERRUPT_ERRORS) as error:
        shop.execute(CHURN_SQL.format("")).fetchall()
    assert time.monotonic() - interrupt_times[0] < 2
    assert "interrupt" in repr(error.value).lower()
    assert shop.sql("SELECT count(*) FROM customers").fetchall() == [(600,)]
    ((running_call, spill_directory),) = recorded_calls
    assert wait_until(lambda: not running_call.workspace._running_thread_ids, timeout_seconds=2)
    assert wait_until(lambda: not running_call._worker.is_alive() and not spill_directory.exists())


def test_ctrl_c_stops_a_call_on_any_polling_thread(shop, monkeypatch):
    def run_until_interrupted(execution):
        threading.Timer(0.15, signal.raise_signal, [signal.SIGINT]).start()
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            execution.workspace.check_cancelled()
            time.sleep(0.01)

    monkeypatch.setattr(predict, "run_predict", run_until_interrupted)
    shop.execute("SET threads = 8")
    for _ in range(6):
        start = time.monotonic()
        with pytest.raises(INTERRUPT_ERRORS, match="(?i)interrupt|^$"):
            shop.execute(CHURN_SQL.format("")).fetchall()
        assert time.monotonic() - start < 15


def test_workspace_reruns_a_paused_statement():
    row_counts = [10**12]
    results = []
    workspace = PausableWorkspace(
        1, "1GB", lambda: workspace._con.execute(f"CREATE OR REPLACE MACRO n() AS {row_counts[-1]}")
    )
    sql = "SELECT count(*) FROM range(n()) _(i) WHERE hash(i) >= i * 0"
    thread = threading.Thread(target=lambda: results.append(workspace.fetch_row(sql)))
    thread.start()
    time.sleep(0.2)
    row_counts.append(10)
    assert wait_until(lambda: workspace.pause() or not thread.is_alive())
    assert results == [(10,)]
    workspace.close()


def test_failed_call_removes_its_spill_directory(shop, recorded_calls):
    with pytest.raises(duckdb.Error, match="not present"):
        shop.execute(CHURN_SQL.format(", device := 'cuda:99'")).fetchall()
    _, spill_directory = recorded_calls[0]
    assert not spill_directory.exists()


def test_failed_transfer_removes_its_spill_directory(shop, recorded_calls, monkeypatch):
    monkeypatch.setattr(call, "TRANSFER_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(duckdb.Error):
        shop.execute(CHURN_SQL.format(", rows := 'plan::INTEGER = 1'")).fetchall()
    assert wait_until(lambda: not any(spill_directory.exists() for _, spill_directory in recorded_calls))


def test_call_limits_torch_to_one_thread_and_restores_the_setting(shop, monkeypatch):
    observed_counts = set()
    compute_states = Backbone.compute_states
    original_count = torch.get_num_threads()

    def record_thread_count(*arguments):
        observed_counts.add(torch.get_num_threads())
        return compute_states(*arguments)

    monkeypatch.setattr(Backbone, "compute_states", record_thread_count)
    torch.set_num_threads(2)
    try:
        shop.execute("SET threads = 3")
        shop.execute(CHURN_SQL.format(", rows := 'id = 1'")).fetchall()
        assert observed_counts == {1}
        assert torch.get_num_threads() == 2
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(original_count)


class MockTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream_class", "delay_seconds", "expects_bar"),
    [(MockTerminal, 0, True), (io.StringIO, 0, False), (MockTerminal, 99, False)],
)
def test_progress_bar_appears_only_for_a_long_call_on_a_terminal(
    shop, monkeypatch, stream_class, delay_seconds, expects_bar
):
    add_completed = progress.Progress.add_completed

    def delay_after_first_batch(tracker, context_count):
        add_completed(tracker, context_count)
        time.sleep(0.3 if tracker.completed_count == context_count else 0)

    stderr = stream_class()
    monkeypatch.setattr(progress.Progress, "add_completed", delay_after_first_batch)
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", delay_seconds)
    monkeypatch.setattr(sys, "stderr", stderr)
    shop.execute(CHURN_SQL.format(", cells := 256")).fetchall()
    lines = stderr.getvalue().split("\r")
    if expects_bar:
        assert any("/600 contexts, 00:" in line and " left" in line for line in lines)
        assert lines[-2].isspace()
    else:
        assert lines == [""]
