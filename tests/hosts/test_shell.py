"""`duckrt shell`, run as a subprocess."""

import json
import os
import signal
import subprocess
import sys
import time

import duckdb
import pexpect
import pytest

import duckrt
from tests.support.small_shop import LONG_RUNNING_SQL, SCHEMA_ARGUMENTS, SCORES_SQL

pytestmark = pytest.mark.slow

SHELL_COMMAND = [sys.executable, "-m", "duckrt.cli", "shell"]
PLAIN_OUTPUT_FLAGS = ["-no-init", "-list", "-noheader"]
COLUMN_COUNT_SQL = "SELECT count(*) FROM rt_schema(infer := false)"


def run_shell(*arguments, **options):
    options.setdefault("input", "")
    return subprocess.run(
        [*SHELL_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )


def find_worker_pid(pid):
    listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True).stdout
    (worker,) = [int(line.split()[0]) for line in listing.splitlines() if int(line.split()[1]) == pid]
    return worker


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def test_shell_returns_the_same_scores_as_python(small_shop_path, expected_scores):
    result = run_shell(small_shop_path, "-readonly", "-json", "-c", SCORES_SQL)
    assert result.returncode == 0, result.stderr
    assert [tuple(row.values()) for row in json.loads(result.stdout)] == expected_scores


def test_shell_transfers_values_unchanged(tmp_path):
    """More than one chunk of rows, with NULLs, and text that is empty, inline, long and not ASCII."""
    setup_sql = """CREATE TABLE notes AS SELECT id, nullif(id % 7, 0) / 3 AS score, id % 2 = 0 AS kept,
        ['', 'größe', NULL, repeat('long ', id % 50), 'exactly 12 b'][1 + id % 5] AS body FROM range(5000) _(id);"""
    digest_sql = """SELECT count(*)::VARCHAR || ' ' || md5(string_agg(c::VARCHAR, '' ORDER BY c::VARCHAR))
        FROM rt_context('notes', 'kept', rows := 'id % 9 = 0', keys := ['notes.id'], infer := false) c"""
    with duckdb.connect() as con:
        duckrt.register(con)
        ((python_digest,),) = con.execute(setup_sql + digest_sql).fetchall()
    assert int(python_digest.split()[0]) > 2048
    assert run_shell(*PLAIN_OUTPUT_FLAGS, "-c", setup_sql + digest_sql).stdout.strip() == python_digest


def test_shell_reports_an_error_and_exit_code_for_piped_input(small_shop_path):
    result = run_shell(
        small_shop_path, *PLAIN_OUTPUT_FLAGS, input=f"FROM rt_predict('custmers', 'age');\n{COLUMN_COUNT_SQL};\n"
    )
    assert (result.returncode, result.stdout) == (1, "7\n")
    assert "Did you mean 'customers'?" in result.stderr
    assert "Traceback" not in result.stderr


def test_shell_prints_notices_to_stderr(small_shop_path):
    result = run_shell(
        small_shop_path, *PLAIN_OUTPUT_FLAGS, "-c", f"FROM rt_predict('customers', 'age', {SCHEMA_ARGUMENTS})"
    )
    assert (result.returncode, result.stdout) == (0, "")
    assert result.stderr.startswith("duckrt: ")


def test_init_file_can_call_the_functions(small_shop_path, tmp_path):
    init = tmp_path / "my init.sql"
    init.write_text(f"CREATE TEMP TABLE seen AS {COLUMN_COUNT_SQL};")
    assert run_shell(small_shop_path, "-init", init, "-list", "-noheader", "-c", "FROM seen").stdout == "7\n"


@pytest.mark.parametrize(("flags", "expected_setting"), [([], "false"), (["-unsigned"], "true")])
def test_shell_preserves_the_unsigned_extensions_setting(flags, expected_setting):
    assert (
        run_shell(
            *PLAIN_OUTPUT_FLAGS, *flags, "-c", "SELECT current_setting('allow_unsigned_extensions')"
        ).stdout.strip()
        == expected_setting
    )


def test_shell_checkpoints_the_file_on_exit(small_shop_path):
    assert (
        run_shell(small_shop_path, "-c", f"CREATE TABLE saved AS {COLUMN_COUNT_SQL}", "-c", ".exit 3").returncode == 3
    )
    assert [path.name for path in small_shop_path.parent.iterdir()] == [small_shop_path.name]


def test_shell_keeps_all_writes_when_the_file_is_reopened(small_shop_path):
    lines = ["CREATE TABLE early AS SELECT 1;", f".open {small_shop_path}", "CREATE TABLE late AS FROM range(300000);"]
    assert run_shell(small_shop_path, input="\n".join(lines)).returncode == 0
    with duckdb.connect(small_shop_path) as con:
        assert con.sql("SELECT count(*) FROM early, late").fetchall() == [(300000,)]


def test_shell_reports_a_killed_worker(small_shop_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*SHELL_COMMAND, small_shop_path, *PLAIN_OUTPUT_FLAGS], text=True, **pipes) as process:
        print(f"{COLUMN_COUNT_SQL};\n{LONG_RUNNING_SQL};", file=process.stdin, flush=True)
        assert process.stdout.readline() == "7\n"
        time.sleep(0.5)
        os.kill(find_worker_pid(process.pid), signal.SIGKILL)
        output, errors = process.communicate(f"{COLUMN_COUNT_SQL};\nSELECT 42;\n", timeout=30)
    assert output == "42\n"
    assert errors.count("The Python worker has stopped") == 2


def test_ctrl_c_cancels_the_call_and_keeps_the_shell_running(small_shop_path, tmp_path):
    # The shell changes the permissions of its history file, so that must not be os.devnull.
    environment = {**os.environ, "TERM": "xterm", "DUCKDB_HISTORY": str(tmp_path / "history")}
    arguments = [
        *SHELL_COMMAND[1:],
        str(small_shop_path),
        *PLAIN_OUTPUT_FLAGS,
        "-dark-mode",
        "-cmd",
        ".prompt ready> more>",
    ]
    with pexpect.spawn(SHELL_COMMAND[0], arguments, env=environment, dimensions=(40, 400), timeout=60) as terminal:

        def submit_sql(sql):
            terminal.expect("ready>")
            terminal.send(" ".join(sql.split()) + ";\r")

        submit_sql(f"SELECT 'rows: ' || count(probability) FROM ({SCORES_SQL})")
        terminal.expect("rows: 40")
        worker = find_worker_pid(terminal.pid)
        submit_sql(LONG_RUNNING_SQL)
        time.sleep(2)
        terminal.sendintr()
        terminal.expect_exact("^C")
        interrupt_time = time.monotonic()
        submit_sql("SELECT 6 * 7 || ' at once'")
        terminal.expect("42 at once")
        assert time.monotonic() - interrupt_time < 10
        submit_sql(f"SELECT 'again: ' || count(probability) FROM ({SCORES_SQL})")
        terminal.expect("again: 40")
        terminal.expect("ready>")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
    assert terminal.signalstatus is None
    deadline = time.monotonic() + 10
    while is_running(worker):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_shell_reports_a_missing_compiler(tmp_path):
    result = run_shell(env={**os.environ, "PATH": "", "CC": "", "DUCKRT_CACHE": str(tmp_path)})
    assert result.returncode == 1
    assert result.stderr.startswith("duckrt: The shell needs a C compiler")
