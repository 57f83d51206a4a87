"""Turns the CSV files of benchmarks.relbench into docs/benchmarks/comparison.md and its plot."""

import argparse
import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median, median_high
from string import Template

from benchmarks.harness import report
from benchmarks.harness.report import DUCKRT, Result
from duckrt.common.errors import DuckrtError

RECORDS = Path(__file__).with_name("records")
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks" / "comparison.md"
NAMES = {
    DUCKRT: "duckrt",
    report.FASTDFS_THIS_RUN: "fastdfs + LightGBM",
    report.SQL_THIS_RUN: "SQL + LightGBM",
    report.GETML_THIS_RUN: "getML + LightGBM",
    report.GRAPHSAGE_THIS_RUN: "GraphSAGE",
}
METRICS = {"auroc": "AUROC", "mae": "MAE"}

Run = dict[str, dict[str, Result]]  # by method, then by task
Pairs = list[tuple[Result, Result]]  # duckrt's result and a peer's, from the same run


def read_run(path: Path) -> Run:
    """The binary and regression forecasts of one run."""
    try:
        results = report.read_results(path)
    except (OSError, KeyError, ValueError) as error:
        raise DuckrtError(f"Could not read '{path}' as the --out file of benchmarks.relbench: {error}") from error
    run: Run = {}
    for result in results:
        if result.is_forecast and result.metric in METRICS and result.method in NAMES:
            run.setdefault(result.method, {})[result.name] = result
    if DUCKRT not in run:
        raise DuckrtError(f"'{path}' has no forecast by duckrt. Make it with benchmarks.relbench --out.")
    return run


def pair_results(runs: Sequence[Run]) -> dict[str, Pairs]:
    """Each peer comes from the first run that has it, so that no ratio spans two runs."""
    pairs: dict[str, Pairs] = {}
    for peer in list(NAMES)[1:]:
        for run in runs:
            if both := [(run[DUCKRT][task], it) for task, it in run.get(peer, {}).items() if task in run[DUCKRT]]:
                pairs.setdefault(peer, both)
    if not pairs:
        raise DuckrtError("No run has a peer. Give benchmarks.relbench --peer, --sql-features, --getml or --graphsage.")
    return pairs


def merge_duckrt_results(runs: Sequence[Run]) -> dict[str, Result]:
    """duckrt's first result on each task, with its memory from the first run that recorded it."""
    own: dict[str, Result] = {}
    for task, result in (item for run in runs for item in run[DUCKRT].items()):
        first = own.get(task, result)
        own[task] = replace(first, peak_mb=first.peak_mb or result.peak_mb)
    return dict(sorted(own.items()))


def get_seconds(result: Result) -> float:
    """On a core shared with other work, the CPU time is the shorter and the truer."""
    return min(time for time in (result.seconds, result.cpu_seconds) if time is not None)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def format_summary_table(pairs: dict[str, Pairs]) -> str:
    rows = []
    for peer, both in pairs.items():
        own, theirs = (sum(map(get_seconds, side)) for side in zip(*both, strict=True))
        ratio = geometric_mean(a.error / b.error for a, b in both)
        won = sum(a.error < b.error for a, b in both)
        lost = sum(a.error > b.error for a, b in both)
        total = f"{_format_speed(theirs / own)} ({own:.0f} s to {theirs:.0f} s)"
        median_speed = _format_speed(median(get_seconds(b) / get_seconds(a) for a, b in both))
        rows.append([NAMES[peer], str(len(both)), f"{won}–{lost}", f"{ratio:.2f}", total, median_speed])
    return format_table(["duckrt against", "Tasks", "Won–lost", "Error ratio", "In total", "On the median task"], rows)


def _format_speed(ratio: float) -> str:
    if max(ratio, 1 / ratio) < 1.05:
        return "level"
    return f"{ratio:.1f}× faster" if ratio >= 1 else f"{1 / ratio:.1f}× slower"


def format_losses(pairs: dict[str, Pairs], own: dict[str, Result]) -> str:
    lines = []
    for peer, both in pairs.items():
        sizes = [(own[b.name].peak_mb, b) for _, b in both if own[b.name].peak_mb and b.peak_mb]
        beaten = {
            "is more accurate": ([b.task for a, b in both if b.error < a.error], len(both)),
            "is faster": ([b.task for a, b in both if get_seconds(b) < get_seconds(a)], len(both)),
            "needs less memory": ([b.task for size, b in sizes if b.peak_mb < size], len(sizes)),
        }
        claims = [
            f"{claim} on {f'all {total} tasks measured' if len(tasks) == total > 1 else ', '.join(tasks)}"
            for claim, (tasks, total) in beaten.items()
            if tasks
        ]
        lines.append(f"- {NAMES[peer]} {'; it '.join(claims) or 'wins on no task in accuracy, time or memory'}.")
    return "\n".join(textwrap.fill(line, 120, subsequent_indent="  ", break_on_hyphens=False) for line in lines)


def format_task_table(methods: Run) -> str:
    rows = []
    for task, own in methods[DUCKRT].items():
        results = [tasks.get(task) for tasks in methods.values()]
        best = min(result.error for result in results if result)
        cells = (_format_cell(result, result.error == best) if result else "" for result in results)
        rows.append([f"{task}, {METRICS[own.metric]}", *cells])
    lines = (median_high([result.lines or 0 for result in tasks.values()]) for tasks in methods.values())
    return format_table(["Task", *map(NAMES.get, methods)], [*rows, ["Lines of user code, median", *map(str, lines)]])


def _format_cell(result: Result, is_best: bool) -> str:
    value = f"{result.value:.1f}" if result.metric == "auroc" else f"{result.value:#.4g}"
    memory = f", {result.peak_mb / 1000:.1f} GB" if result.peak_mb else ""
    return f"{f'**{value}**' if is_best else value} ({get_seconds(result):.1f} s{memory})"


def write_plot(pairs: dict[str, Pairs], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise DuckrtError("The plot needs matplotlib. Run: pip install matplotlib") from error

    figure = Figure((7.2, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="0.8", zorder=0)
    axes.axvline(1, color="0.8", zorder=0)
    axes.scatter(1, 1, s=120, marker="*", color="black", label="duckrt", zorder=3)
    for (peer, both), marker in zip(pairs.items(), "osD^", strict=False):
        points = [(get_seconds(b) / get_seconds(a), b.error / a.error) for a, b in both]
        axes.scatter(*zip(*points, strict=True), marker=marker, alpha=0.8, label=NAMES[peer])
    axes.set(xscale="log", xlabel="Time, as a multiple of duckrt's", ylabel="Error, as a multiple of duckrt's")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.yaxis.set_major_formatter("{x:g}×")
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize="small", handletextpad=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def write_page(paths: Sequence[Path], hardware: str, page: Path) -> None:
    runs = list(map(read_run, paths))
    settings = {result.setting for run in runs for result in run[DUCKRT].values()}
    if len(settings) > 1:
        raise DuckrtError(f"The runs cannot be compared, as their settings differ: {'; '.join(sorted(settings))}.")
    pairs = pair_results(runs)
    own = merge_duckrt_results(runs)
    methods = {DUCKRT: own} | {peer: {b.name: b for _, b in both} for peer, both in pairs.items()}
    sources = (
        [f"`{path.name}`", ", ".join(name for method, name in NAMES.items() if method in run), str(len(run[DUCKRT]))]
        for path, run in zip(paths, runs, strict=True)
    )
    write_plot(pairs, page.with_suffix(".png"))
    text = Template(Path(__file__).with_suffix(".template.md").read_text(encoding="utf-8")).substitute(
        hardware=hardware,
        setting=settings.pop(),
        summary=format_summary_table(pairs),
        losses=format_losses(pairs, own),
        plot=page.with_suffix(".png").name,
        tasks=format_task_table(methods),
        runs=format_table(["Run", "Methods", "Tasks"], sources),
    )
    page.write_text(text, encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comparison", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="default: the files in benchmarks/records")
    parser.add_argument("--hardware", required=True, help="what the runs were made on, as 'one core of an AMD EPYC'")
    parser.add_argument("--out", type=Path, default=PAGE, help="the plot is written beside it")
    args = parser.parse_args(argv)
    if not args.out.parent.is_dir():
        parser.error(f"--out: the directory '{args.out.parent}' does not exist.")
    try:
        write_page(args.runs or sorted(RECORDS.glob("*.csv")), args.hardware, args.out)
    except DuckrtError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
