"""The `duckrt pretrain` command."""

import argparse
import os
import sys
from pathlib import Path


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="duckrt pretrain", description="Pretrain a small Relational Transformer.")
    parser.add_argument("output_directory", type=Path, help="the model's directory; repeat the command to resume")
    parser.add_argument("databases", type=Path, nargs="*", help="DuckDB files or RelBench directories")
    parser.add_argument("--config", type=Path, help="a YAML file of settings")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="override settings")
    parser.add_argument("--examples", type=Path, help="a cache directory for mined examples, which runs can share")
    parser.add_argument(
        "--only", choices=["mine", "train"], help="stop after mining, or train on the examples that are already mined"
    )
    parser.add_argument("--device", help="a torch device (default: a GPU if one is available)")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="total thread count of all processes")
    return parser


def main(argv: list[str]) -> int:
    arguments = _build_parser().parse_args(argv)
    # These import torch, which `--help` does not need.
    from duckrt.pretraining.config import read_training_config
    from duckrt.pretraining.run import run_pretraining
    from duckrt.pretraining.sources import find_databases

    try:
        run_pretraining(
            read_training_config(arguments.config, arguments.set),
            find_databases(arguments.databases),
            output_directory=arguments.output_directory,
            examples_directory=arguments.examples or arguments.output_directory / "examples",
            device_name=arguments.device,
            thread_count=arguments.threads,
            should_mine=arguments.only != "train",
            should_train=arguments.only != "mine",
        )
    except KeyboardInterrupt:
        print("duckrt: Interrupted. Run the same command to resume.", file=sys.stderr)
        raise
    return 0
