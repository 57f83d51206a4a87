"""`duckrt pretrain` on a user's DuckDB file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import duckdb
import pytest

from duckrt.cli import main
from duckrt.pretraining import trainer

SHOP_SQL_PATH = Path(__file__).parents[2] / "sql" / "shop.sql"
SMALL_SETTINGS = ["width=16", "synthetic=2", "panels=4", "draws=2", "questions=1", "cut_rows=3000", "held_out_every=2"]
SMALL_SETTINGS += ["batch=8"]


class CompletedRun(NamedTuple):
    output_directory: Path
    arguments: list[str]  # repeat the run on the same cached examples


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrain")
    with duckdb.connect(directory / "shop.duckdb") as con:
        con.execute(SHOP_SQL_PATH.read_text())
    arguments = [str(directory / "shop.duckdb"), "--examples", str(directory / "examples"), "--threads", "1"]
    arguments += ["--set", *SMALL_SETTINGS, "steps=30", "save_every=10", "rate=0.1"]
    assert main(["pretrain", str(directory / "model"), *arguments]) == 0
    return CompletedRun(directory / "model", arguments)


def read_weights(directory):
    return (directory / "model.safetensors").read_bytes()


def read_log(directory):
    return [json.loads(line) for line in (directory / "log.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_pretrain_logs_validation_losses_and_saves_a_usable_model(completed_run, shop):
    log = read_log(completed_run.output_directory)
    assert [record["step"] for record in log] == [10, 20, 30]
    assert all(record["held-out real"] > 0 and record["held-out synthetic"] > 0 for record in log)
    call = "rt_predict('customers', 'count(orders.*) = 0', horizon := '90 days', head := 'none', model := ?)"
    [(distinct_count,)] = shop.execute(
        f"SELECT count(DISTINCT probability) FROM {call}", [str(completed_run.output_directory)]
    ).fetchall()
    assert distinct_count > 100


@pytest.mark.slow
def test_pretrain_resumes_an_interrupted_run_to_the_same_weights(completed_run, tmp_path, monkeypatch, capsys):
    compute_learning_rate = trainer.compute_learning_rate

    def interrupt_at_step_17(step, config):
        if step == 17:
            raise KeyboardInterrupt
        return compute_learning_rate(step, config)

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "compute_learning_rate", interrupt_at_step_17)
        assert main(["pretrain", str(tmp_path), *completed_run.arguments]) == 130
    assert "same command to resume" in capsys.readouterr().err
    assert read_weights(tmp_path) != read_weights(completed_run.output_directory)
    assert main(["pretrain", str(tmp_path), *completed_run.arguments]) == 0
    assert read_weights(tmp_path) == read_weights(completed_run.output_directory)


@pytest.mark.slow
def test_pretrain_trains_in_two_processes_under_torchrun(completed_run, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "-m", "duckrt.cli", "pretrain", str(tmp_path), *completed_run.arguments], check=True)
    assert read_log(tmp_path)[-1]["step"] == 30
    # The weights differ because the second process contributes its own batches.
    assert read_weights(tmp_path) != read_weights(completed_run.output_directory)


@pytest.mark.slow
def test_pretrain_never_overwrites_another_model(completed_run, tmp_path, capsys):
    output_directory, arguments = completed_run
    original_weights = read_weights(output_directory)
    assert main(["pretrain", str(output_directory), *arguments, "steps=31"]) == 1
    assert "other settings" in capsys.readouterr().err
    assert read_weights(output_directory) == original_weights
    shutil.copy(output_directory / "config.json", tmp_path)
    assert main(["pretrain", str(tmp_path), *arguments]) == 1
    assert "already holds a model" in capsys.readouterr().err


@pytest.mark.slow
def test_pretrain_mines_and_trains_separately_on_a_partial_corpus(tmp_path, capsys):
    arguments = ["pretrain", str(tmp_path), "--threads", "1", "--set", *SMALL_SETTINGS, "synthetic=0", "steps=2"]
    assert main([*arguments, "--only", "train"]) == 1
    assert "No task was mined" in capsys.readouterr().err
    assert main([*arguments, "--only", "mine"]) == 0
    assert not (tmp_path / "log.jsonl").exists()
    arguments[1] = str(tmp_path / "larger")
    assert main([*arguments, "synthetic=50", "--examples", str(tmp_path / "examples"), "--only", "train"]) == 0
    assert read_log(tmp_path / "larger")[-1]["step"] == 2
    assert len(list((tmp_path / "examples").iterdir())) == 1


def test_pretrain_suggests_the_nearest_setting_name(tmp_path, capsys):
    assert main(["pretrain", str(tmp_path), "--set", "step=5"]) == 1
    assert "'steps'" in capsys.readouterr().err
