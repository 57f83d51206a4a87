"""The `duckrt` command. Each subcommand is imported only when it runs, so that `--help` is fast."""

import importlib
import sys

from duckrt.common.errors import DuckrtError, format_suggestion

EXIT_FAILURE = 1
EXIT_USAGE_ERROR = 2
EXIT_INTERRUPTED = 130  # 128 + SIGINT

COMMANDS = {
    "shell": "duckrt.hosts.shell.command",
    "report": "duckrt.report.command",
    "score": "duckrt.hosts.ray.command",
    "pretrain": "duckrt.pretraining.command",
}

USAGE = """\
usage: duckrt COMMAND [ARGUMENTS]

Prediction over a relational database, from plain SQL, inside DuckDB.

commands:
  shell [FILE] [FLAGS]        start the DuckDB shell with rt_predict and the other functions
  report FILE TABLE COLUMN    write an HTML page on a prediction: backtest, plots and drivers
  score DATABASE CALL OUTPUT  score a large database on Ray, and write Parquet
  pretrain ...                pretrain a model

options:
  -h, --help                  show this text; after a command, that command's own
  --version                   show duckrt's version"""


def main(argv: list[str] | None = None) -> int:
    if argv is None:
        argv = sys.argv[1:]
    command, *arguments = argv or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
        return 0
    if command == "--version":
        from importlib.metadata import version  # slow to import

        print(f"duckrt {version('duckrt')}")
        return 0
    if command not in COMMANDS:
        print(f"duckrt: There is no command '{command}'. {format_suggestion(command, COMMANDS)}", file=sys.stderr)
        return EXIT_USAGE_ERROR
    try:
        return importlib.import_module(COMMANDS[command]).main(arguments)
    except DuckrtError as error:
        print(f"duckrt: {error}", file=sys.stderr)
        return EXIT_FAILURE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
