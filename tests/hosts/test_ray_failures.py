"""Retries, isolation and publishing, on mocks. No test here starts Ray."""

import errno
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import ray

from duckrt.common.errors import DuckrtError
from duckrt.hosts.ray import cluster, scoring
from duckrt.hosts.ray.output import create_staging_directory, publish_parts
from duckrt.hosts.ray.scheduler import MAX_RETRIES, iter_task_results

OUT_OF_MEMORY = ray.exceptions.OutOfMemoryError("The node is low on memory.")


class FakeRay:
    """Completes tasks in order of submission. Part `index` first fails with each error in `errors[index]`."""

    exceptions = ray.exceptions

    def __init__(self, errors):
        self.errors = errors
        self.attempt_counts = Counter()
        self.max_running_count = 0
        self.cancelled = []

    def submit(self, part_index):
        self.attempt_counts[part_index] += 1
        return part_index, self.attempt_counts[part_index] - 1

    def wait(self, references):
        self.max_running_count = max(self.max_running_count, len(references))
        return references[:1], references[1:]

    def get(self, reference):
        part_index, attempt_index = reference
        errors = self.errors.get(part_index, [])
        if attempt_index < len(errors):
            raise errors[attempt_index]
        return part_index

    def cancel(self, reference, force):
        self.cancelled.append(reference)


@pytest.mark.parametrize("error", [OUT_OF_MEMORY, ray.exceptions.WorkerCrashedError()])
def test_scheduler_retries_a_killed_part(error):
    fake_ray = FakeRay({1: [error] * MAX_RETRIES})
    assert sorted(iter_task_results(fake_ray, fake_ray.submit, part_count=4, worker_count=2)) == [0, 1, 2, 3]
    assert fake_ray.attempt_counts == {0: 1, 1: MAX_RETRIES + 1, 2: 1, 3: 1}
    assert fake_ray.max_running_count == 2


def test_scheduler_counts_out_of_memory_kills_against_the_retry_limit():
    fake_ray = FakeRay({0: [OUT_OF_MEMORY] * 100})
    with pytest.raises(DuckrtError, match="A part failed: OutOfMemoryError: The node is low on memory"):
        list(iter_task_results(fake_ray, fake_ray.submit, part_count=1, worker_count=1))
    assert fake_ray.attempt_counts == {0: MAX_RETRIES + 1}


def test_scheduler_cancels_other_parts_without_retrying_a_task_exception():
    fake_ray = FakeRay({0: [ray.exceptions.RayTaskError("score_part", "", DuckrtError("Invalid model."))]})
    with pytest.raises(DuckrtError, match=r"^Invalid model\.$"):
        list(iter_task_results(fake_ray, fake_ray.submit, part_count=3, worker_count=2))
    assert fake_ray.attempt_counts == {0: 1, 1: 1}
    assert fake_ray.cancelled == [(1, 0)]


def test_score_disables_the_retries_of_ray():
    mock_ray = Mock()
    scoring._score_parts(mock_ray, SimpleNamespace(thread_count=1, part_count=0), None, worker_count=1)
    assert mock_ray.remote.call_args.kwargs["max_retries"] == 0


@pytest.fixture
def mock_init(monkeypatch):
    """Replaces everything in Ray that could start a process or open a socket."""
    monkeypatch.setattr("ray._private.node.Node.start_api_server", Mock(side_effect=AssertionError))
    monkeypatch.setattr("ray._private.services.node_ip_address_from_perspective", Mock(side_effect=AssertionError))
    monkeypatch.setattr("ray._private.services.get_localhost_ip", lambda: "127.0.0.1")
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(ray, "shutdown", Mock())
    monkeypatch.setattr(ray, "init", Mock())
    return ray.init


def build_context(address):
    return SimpleNamespace(address_info={"gcs_address": address})


def test_local_ray_patches_take_effect_during_init(mock_init):
    def init(*arguments, **options):
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        ray._private.node.Node.start_api_server()
        return build_context(f"{ray._private.services.get_node_ip_address()}:6379")

    mock_init.side_effect = init
    with cluster.start_local_ray(1) as address:
        assert address == "127.0.0.1:6379"
    assert ray._private.ray_constants.ENABLE_RAY_CLUSTER


@pytest.mark.parametrize(
    ("address", "cause"), [("node.invalid:6379", "started on node.invalid"), ("127.0.0.1:6379", "did not call")]
)
def test_local_ray_shuts_down_if_a_patch_had_no_effect(mock_init, address, cause):
    mock_init.return_value = build_context(address)
    with pytest.raises(DuckrtError, match=cause), cluster.start_local_ray(1):
        pass
    ray.shutdown.assert_called_once()


@pytest.mark.parametrize("name", [cluster.CLUSTER_FLAG, cluster.API_SERVER_LAUNCHER])
def test_local_ray_does_not_start_if_a_patched_name_is_missing(mock_init, monkeypatch, name):
    monkeypatch.delattr(name)
    with pytest.raises(DuckrtError, match="cannot be restricted to this machine"), cluster.start_local_ray(1):
        pass
    mock_init.assert_not_called()


@pytest.fixture
def windows_rename(monkeypatch):
    original_rename = Path.rename

    def rename(path, target):
        if target.exists():
            raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists")
        return original_rename(path, target)

    monkeypatch.setattr(Path, "rename", rename)


def write_part(staging_directory):
    path = staging_directory / "attempt.parquet"
    path.write_text("scores")
    return path


@pytest.mark.parametrize("output_exists", [False, True])
def test_publish_parts_fills_a_new_or_empty_directory_on_windows(tmp_path, windows_rename, output_exists):
    output_directory = tmp_path / "out"
    if output_exists:
        output_directory.mkdir()
    with create_staging_directory(output_directory) as staging_directory:
        publish_parts([write_part(staging_directory)], staging_directory, output_directory)
    assert (output_directory / "part-00000.parquet").read_text() == "scores"
    assert os.listdir(tmp_path) == ["out"]


def test_publish_parts_keeps_the_scores_if_the_output_directory_is_no_longer_empty(tmp_path):
    output_directory = tmp_path / "out"
    with pytest.raises(DuckrtError) as raised, create_staging_directory(output_directory) as staging_directory:
        output_directory.mkdir()
        (output_directory / "other.txt").touch()
        publish_parts([write_part(staging_directory)], staging_directory, output_directory)
    (kept_path,) = tmp_path.glob(".out-*/part-00000.parquet")
    assert kept_path.read_text() == "scores"
    assert f"They are in '{kept_path.parent}'" in str(raised.value)
    assert os.listdir(output_directory) == ["other.txt"]
