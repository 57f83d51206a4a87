import pytest

from benchmarks import comparison
from benchmarks.harness import report
from benchmarks.harness.report import DUCKRT, FASTDFS_THIS_RUN, GRAPHSAGE_THIS_RUN, Result


def build_result(task, method, value, seconds, setting="test split", **cost):
    return Result("db", task, "mae", method, value, seconds, 10, lines=7, is_forecast=True, setting=setting, **cost)


def write_page(directory, *runs):
    paths = [directory / f"run{number}.csv" for number in range(len(runs))]
    for path, run in zip(paths, runs, strict=True):
        report.write_results(path, run)
    return comparison.main([*map(str, paths), "--hardware", "an abacus", "--out", str(directory / "page.md")])


def test_ratios_stay_within_a_run_and_losses_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "write_plot", lambda pairs, path: None)
    first = [
        build_result("won", DUCKRT, 1, 2),
        build_result("won", FASTDFS_THIS_RUN, 8, 11, peak_mb=400),
        build_result("lost", DUCKRT, 2, 2),
        build_result("lost", FASTDFS_THIS_RUN, 1, 1),
    ]
    second = [
        build_result("won", DUCKRT, 1, 10, peak_mb=900),
        build_result("won", GRAPHSAGE_THIS_RUN, 4, 99, cpu_seconds=5),
    ]
    assert write_page(tmp_path, first, second) == 0
    page = (tmp_path / "page.md").read_text()
    assert "| fastdfs + LightGBM | 2 | 1–1 | 0.50 | 3.0× faster (4 s to 12 s) | 3.0× faster |" in page
    assert "| GraphSAGE | 1 | 1–0 | 0.25 | 2.0× slower (10 s to 5 s) | 2.0× slower |" in page
    assert "LightGBM is more accurate on lost; it is faster on lost; it needs less memory on won." in page
    assert "| db/won, MAE | **1.000** (2.0 s, 0.9 GB) | 8.000 (11.0 s, 0.4 GB) | 4.000 (5.0 s) |" in page


@pytest.mark.slow
def test_plot_is_written_beside_the_page(tmp_path):
    pytest.importorskip("matplotlib")
    assert write_page(tmp_path, [build_result("a", DUCKRT, 1, 2), build_result("a", FASTDFS_THIS_RUN, 2, 3)]) == 0
    assert "(page.png)" in (tmp_path / "page.md").read_text()
    assert (tmp_path / "page.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([[build_result("a", DUCKRT, 1, 1)]], "No run has a peer"),
        ([[build_result("a", FASTDFS_THIS_RUN, 1, 1)]], "no forecast by duckrt"),
        ([[build_result("a", DUCKRT, 1, 1)], [build_result("a", DUCKRT, 1, 1, "val split")]], "settings differ"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused(tmp_path, capsys, runs, message):
    assert write_page(tmp_path, *runs) == 2
    assert message in capsys.readouterr().err
