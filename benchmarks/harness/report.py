"""Results: reading and writing them, and printing them beside the peers'."""

import csv
from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from statistics import geometric_mean

from benchmarks.harness.metrics import convert_score_to_error

DUCKRT = "duckrt"
FASTDFS = "fastdfs+LightGBM"
FASTDFS_THIS_RUN = "fastdfs+LightGBM (this run)"
SQL_THIS_RUN = "SQL+LightGBM (this run)"
GETML_THIS_RUN = "getML+LightGBM (this run)"
GRAPHSAGE_THIS_RUN = "GraphSAGE (this run)"
OWN_PAST_THIS_RUN = "own past (this run)"
PEERS_THIS_RUN = (FASTDFS_THIS_RUN, SQL_THIS_RUN, GETML_THIS_RUN, GRAPHSAGE_THIS_RUN)

MIN_ERROR = 1e-9  # a perfect score would make every ratio 0 or infinite


@dataclass(frozen=True)
class Result:
    """A row of peers.csv, and of this runner's own output."""

    database: str
    task: str
    metric: str
    method: str
    value: float | None = None
    seconds: float | None = None
    test_rows: int | None = None
    failure: str = ""
    cpu_seconds: float | None = None
    peak_mb: float | None = None
    lines: int | None = None
    is_forecast: bool | None = None
    setting: str = ""  # the split, the protocol and the threads

    @property
    def name(self) -> str:
        return f"{self.database}/{self.task}"

    @property
    def error(self) -> float:
        assert self.value is not None
        return max(convert_score_to_error(self.metric, self.value), MIN_ERROR)


def read_results(path: Path) -> list[Result]:
    with path.open(newline="", encoding="utf-8") as file:
        return [
            Result(
                row["database"],
                row["task"],
                row["metric"],
                row["method"],
                float(row["value"]),
                float(row["seconds"]) if row["seconds"] else None,
                int(row["test_rows"]),
                cpu_seconds=float(row["cpu_seconds"]) if row.get("cpu_seconds") else None,
                peak_mb=float(row["peak_mb"]) if row.get("peak_mb") else None,
                lines=int(row["lines"]) if row.get("lines") else None,
                is_forecast=row["is_forecast"] == "True" if row.get("is_forecast") else None,
                setting=row.get("setting", ""),
            )
            for row in csv.DictReader(file)
            if row["value"]
        ]


def write_results(path: Path, results: Iterable[Result]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([[field.name for field in fields(Result)], *map(astuple, results)])


def format_task_lines(results: list[Result]) -> list[str]:
    """One task's results, a method to a line."""
    first = results[0]
    lines = [f"{first.name}  ({first.metric}, {first.test_rows} rows)" if first.metric else first.name]
    for result in results:
        seconds = "" if result.seconds is None else f"{result.seconds:9.2f} s"
        memory = "" if result.peak_mb is None else f"{result.peak_mb:7.0f} MB"
        outcome = f"FAILED: {result.failure}" if result.value is None else f"{result.value:10.4f}{seconds}{memory}"
        lines.append(f"  {result.method:32}{outcome}")
    return lines


def format_summary_lines(results: list[Result], forecasts: set[str]) -> list[str]:
    """Ratios over the binary and regression tasks. `forecasts` names the tasks that are not fill-ins."""
    scored = [result for result in results if result.value is not None and result.metric in ("auroc", "mae")]
    ours = {result.name: result for result in scored if result.method == DUCKRT}
    peers = [result for result in scored if result.method != DUCKRT and result.name in ours]
    worst_first = sorted(peers, key=lambda peer: -peer.error)
    recorded = [peer for peer in worst_first if peer.method not in (*PEERS_THIS_RUN, OWN_PAST_THIS_RUN)]
    side_by_side = {
        method: [p for p in peers if p.method == method and p.name in forecasts] for method in PEERS_THIS_RUN
    }
    comparisons = {
        f"{FASTDFS}, forecasts": [p for p in peers if p.method == FASTDFS and p.name in forecasts],
        **{f"{method}, forecasts": chosen for method, chosen in side_by_side.items()},
        "the best peer, all tasks": list({peer.name: peer for peer in recorded or worst_first}.values()),
    }
    lines = [
        f"Error against {title}: {geometric_mean(ours[p.name].error / p.error for p in chosen):.3f}"
        f" (geometric mean of {len(chosen)})"
        for title, chosen in comparisons.items()
        if chosen
    ]
    for method, chosen in side_by_side.items():
        own = sum(ours[peer.name].seconds or 0 for peer in chosen)
        if theirs := sum(peer.seconds or 0 for peer in chosen):
            lines.append(f"Time against {method}, forecasts: {own / theirs:.2f} ({own:.1f} s to {theirs:.1f} s)")
    if failed := [f"{result.name} ({result.method})" for result in results if result.value is None]:
        lines.append(f"Failed, and so left out: {', '.join(failed)}")
    return lines
