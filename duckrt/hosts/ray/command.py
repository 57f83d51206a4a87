"""The command line of `duckrt score`."""

import argparse
import logging

import duckrt


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("duckrt score", description="Fit once, score in parts on Ray, and write Parquet.")
    parser.add_argument("database", help="a DuckDB file, which is opened read-only, or a directory of Parquet files")
    parser.add_argument("call", help="like \"rt_predict('customers', 'count(orders.*) = 0', horizon := '90 days')\"")
    parser.add_argument("output", help="a new or empty directory for the scores")
    parser.add_argument("--workers", type=int, help="parts that run concurrently (default: enough for all cores)")
    parser.add_argument("--threads", type=int, default=1, help="threads for each worker (default: 1)")
    parser.add_argument("--parts", type=int, help="number of parts and output files (default: one for each worker)")
    parser.add_argument("--memory-limit", help="DuckDB's memory_limit, like 8GB, for the fit and for each worker")
    parser.add_argument("--address", help="a Ray cluster's HOST:PORT (default: start Ray on this machine)")
    return parser


def main(argv: list[str]) -> int:
    arguments = _build_parser().parse_args(argv)
    notice_handler = logging.StreamHandler()
    notice_handler.setFormatter(logging.Formatter("duckrt: %(message)s"))
    logging.getLogger("duckrt").addHandler(notice_handler)
    row_count = duckrt.score(**vars(arguments))
    print(f"Wrote {row_count:,} rows to '{arguments.output}'.")
    return 0
