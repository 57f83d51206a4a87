"""`duckrt shell`: starts the worker, and then executes the stock shell.

The shell replaces this process, so it handles flags, signals, job control and the exit code itself.
"""

import importlib.util
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import quote_literal
from duckrt.hosts.shell.extension import get_extension_path
from duckrt.planner.registry import build_all_macros_sql


def find_stock_shell() -> Path:
    package = importlib.util.find_spec("duckdb_cli")
    shell = Path(package.origin).with_name("duckdb") if package and package.origin else None
    if not (shell and shell.is_file()):
        raise DuckrtError(
            'The DuckDB shell is not installed. In duckrt\'s source directory, run: pip install ".[shell]"'
        )
    return shell


def _has_flag(argv: list[str], flag: str) -> bool:
    return flag in argv or f"-{flag}" in argv


def _start_worker() -> socket.socket:
    shell_socket, worker_socket = socket.socketpair()
    with worker_socket:
        # A new session keeps Ctrl-C from the worker: the shell interrupts the statement instead.
        # With -P, a file in the working directory cannot shadow a module.
        subprocess.Popen(
            [sys.executable, "-P", "-m", "duckrt.hosts.shell.worker", str(worker_socket.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[worker_socket.fileno()],
            start_new_session=True,
        )
    return shell_socket


def _build_setup_sql(extension: Path, allow_unsigned: bool) -> str:
    restrict_sql = "" if allow_unsigned else "SET allow_unsigned_extensions = false;"
    # Binds the lifetime of the shim's connection to the shell's: see replace_hold_function in shim.c.
    hold_sql = "PREPARE _rt_hold AS SELECT _rt_hold(); SET VARIABLE _rt_hold = _rt_hold(); RESET VARIABLE _rt_hold;"
    return f"LOAD {quote_literal(str(extension))}; {hold_sql} {restrict_sql}\n{build_all_macros_sql()}"


def _defer_init_file(argv: list[str]) -> list[str]:
    """Turn -init into a -cmd. The shell reads an -init file first, before the functions are defined."""
    for index, flag in enumerate(argv[:-1]):
        if flag in ("-init", "--init"):
            path = argv[index + 1].replace("\\", "\\\\").replace('"', '\\"')
            return ["-no-init", "-cmd", f'.read "{path}"', *argv[:index], *argv[index + 2 :]]
    return argv


def main(argv: list[str]) -> NoReturn:
    if os.name != "posix":
        raise DuckrtError("The shell runs on Linux and macOS. On Windows, use it under WSL, or use Python or dbt.")
    if _has_flag(argv, "-safe"):
        raise DuckrtError("-safe forbids loading extensions, and the functions need one. Remove it.")
    shell = find_stock_shell()
    extension = get_extension_path(shell)
    connection = _start_worker()
    connection.set_inheritable(True)
    setup = _build_setup_sql(extension, _has_flag(argv, "-unsigned"))
    # Python ignores this signal, and the shell would inherit that and keep writing to a closed pipe.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve(
        shell,
        ["duckdb", "-unsigned", "-cmd", setup, *_defer_init_file(argv)],
        {**os.environ, "DUCKRT_SOCKET": str(connection.fileno())},
    )
