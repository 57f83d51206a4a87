"""Compares what rt_schema() infers, with nothing declared, against RelBench manifests.

python -m benchmarks.accuracy.schema_inference --data DIRECTORY [DIRECTORY ...]
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import duckdb

import duckrt
from duckrt.pretraining.sources import load_relbench_database, read_manifest

Fact = tuple[str, str, str, str]  # role, table, column, parent


def iter_databases(directories: Sequence[Path]) -> Iterator[tuple[Path, duckdb.DuckDBPyConnection]]:
    """Each directory is a database, or holds some."""
    for directory in directories:
        for manifest in [*directory.glob("manifest.yaml"), *sorted(directory.glob("*/manifest.yaml"))]:
            with duckdb.connect(config={"threads": 1}) as con:
                duckrt.register(con)
                load_relbench_database(con, manifest.parent)
                yield manifest.parent, con


def read_expected_facts(directory: Path) -> set[Fact]:
    facts = set()
    for table, spec in read_manifest(directory)["tables"].items():
        facts |= {("link", table, column, parent) for column, parent in (spec.get("fkeys") or {}).items()}
        facts |= {
            (role, table, spec[name], "") for role, name in (("time", "time_col"), ("key", "pkey")) if spec.get(name)
        }
    return facts


def fetch_inferred_facts(con: duckdb.DuckDBPyConnection) -> set[Fact]:
    sql = """SELECT role, table_name, column_name, coalesce(split_part(target, '.', 1), '')
             FROM rt_schema() WHERE role IN ('key', 'link', 'time')"""
    return set(con.execute(sql).fetchall())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, nargs="+", required=True, metavar="DIRECTORY")
    totals: Counter[tuple[str, str]] = Counter()
    for directory, con in iter_databases(parser.parse_args().data):
        start = time.perf_counter()
        truth = read_expected_facts(directory)
        guesses = fetch_inferred_facts(con)
        print(f"{directory.name}: {time.perf_counter() - start:.1f} s")
        for outcome, facts in (("right", truth & guesses), ("missed", truth - guesses), ("extra", guesses - truth)):
            totals.update((fact[0], outcome) for fact in facts)
            for role, table, column, parent in sorted(facts) if outcome != "right" else ():
                print(f"  {outcome} {role} {table}.{column}{parent and f' -> {parent}'}")
    for role in ("link", "time", "key"):
        right, missed, extra = (totals[role, outcome] for outcome in ("right", "missed", "extra"))
        print(
            f"{role}s: {right} of {right + missed} found ({right / max(right + missed, 1):.1%}), "
            f"{right} of {right + extra} guesses right ({right / max(right + extra, 1):.1%})"
        )


if __name__ == "__main__":
    main()
