"""The command line of `duckrt report`."""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any

import duckdb

from duckrt.common.errors import DuckrtError, convert_duckdb_error
from duckrt.hosts.file_views import READER_BY_SUFFIX, build_directory_views_sql, build_file_view_sql
from duckrt.planner.arguments import ARGUMENT_SPECS, ArgumentType
from duckrt.planner.registry import FUNCTIONS
from duckrt.report.data import ReportCall, collect_report_data
from duckrt.report.page import render_page

DESCRIPTION = """\
Writes one self-contained HTML page on a prediction query: a verdict against naive baselines, the charts and tables that
fit the target, the highest predictions with their reasons, and the details of the backtest.

    duckrt report shop.duckdb customers 'count(orders.*) = 0' --horizon '90 days' -o churn.html"""

ARGUMENT_NAMES = list(filter(FUNCTIONS["rt_evaluate"].accepts_argument, FUNCTIONS["rt_evaluate"].arguments))
# The keywords for `add_argument`. Any other type is one string.
_FLAG_OPTIONS: dict[ArgumentType, dict[str, Any]] = {
    ArgumentType.BOOLEAN: {"action": argparse.BooleanOptionalAction},
    ArgumentType.INTEGER: {"type": int},
    ArgumentType.FRACTION: {"type": float},
    ArgumentType.TEXT_LIST: {"action": "append"},
    ArgumentType.ANCHOR: {"action": "append"},
}


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="duckrt report",
        usage="%(prog)s DATABASE TABLE COLUMN [-o FILE] [--NAME VALUE ...]",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "database", type=Path, help="a DuckDB file, a directory of Parquet or CSV files, or a .sql script"
    )
    parser.add_argument("table", help="as in rt_predict")
    parser.add_argument("column", help="the column or expression to predict")
    parser.add_argument("-o", "--output", type=Path, default=Path("report.html"), help="default: report.html")
    parser.add_argument("--title", help="the page's heading; default: the query in words")
    parser.add_argument("--predictions", metavar="TABLE", help="saved results of rt_predict, to score with rt_monitor")
    group = parser.add_argument_group("the named arguments of rt_evaluate (repeat a flag for a list)")
    for name in ARGUMENT_NAMES:
        flags = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}"))
        group.add_argument(*flags, **_FLAG_OPTIONS.get(ARGUMENT_SPECS[name].type, {}))
    return parser


def _build_call(options: argparse.Namespace) -> ReportCall:
    arguments = {
        name: value for name in (*ARGUMENT_NAMES, "predictions") if (value := getattr(options, name)) is not None
    }
    if len(arguments.get("anchor", ())) == 1:
        # A column name is a valid anchor only outside a list.
        arguments["anchor"] = arguments["anchor"][0]
    return ReportCall(options.table, options.column, arguments)


def _open_database(path: Path) -> duckdb.DuckDBPyConnection:
    if not path.exists():
        raise DuckrtError(f"There is no file or directory '{path}'.")
    if path.is_dir():
        script = build_directory_views_sql(path, READER_BY_SUFFIX)
    elif path.suffix.lower() in READER_BY_SUFFIX:
        script = build_file_view_sql(path.stem, path)
    elif path.is_file() and path.suffix.lower() != ".sql":
        return duckdb.connect(str(path), read_only=True)
    else:
        script = path.read_text(encoding="utf-8-sig", errors="replace")
    con = duckdb.connect()
    con.execute(script)
    return con


def _check_output_path(output: Path, database: Path) -> None:
    """Fail before the backtest, which may take minutes."""
    if output.is_dir() or not output.parent.is_dir():
        raise DuckrtError(f"Cannot write '{output}'. Give -o a file name in a directory that exists.")
    if output.exists() and database.exists() and output.samefile(database):
        raise DuckrtError(f"'{output}' is the database itself. Give -o another name.")


def main(argv: list[str]) -> int:
    options = _build_parser().parse_args(argv)
    _check_output_path(options.output, options.database)
    # The calls repeat each other's notices, so they are printed once, at the end.
    logging.getLogger("duckrt").addHandler(logging.NullHandler())
    try:
        with _open_database(options.database) as con:
            data = collect_report_data(con, _build_call(options))
        options.output.write_text(render_page(data, options.database.resolve().name, options.title), encoding="utf-8")
    except duckdb.Error as error:
        raise convert_duckdb_error(error) from None
    except OSError as error:
        raise DuckrtError(f"Cannot use '{error.filename}': {error.strerror}.") from None
    for notice in data.notices:
        print(f"duckrt: {notice}", file=sys.stderr)
    print(f"Wrote {options.output}")
    return 0
