import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from duckrt.common.errors import ResourceError
from duckrt.common.parallel import Scheduler, map_parallel
from duckrt.model import embedder, text_embeddings
from duckrt.model.config import DEFAULT_EMBEDDER
from duckrt.model.text_embeddings import embed_names, embed_texts, get_cache_directory

pytestmark = pytest.mark.slow

NAMES = ["price of orders", "Unit Price of ünïcode/表", "", "price of orders"]
PINNED_REVISION = embedder.PINNED_REVISIONS[DEFAULT_EMBEDDER]


def clear_memory_caches(monkeypatch):
    monkeypatch.setattr(text_embeddings, "_name_cache", text_embeddings._VectorCache(100))
    monkeypatch.setattr(text_embeddings, "_text_cache", text_embeddings._VectorCache(100))


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    clear_memory_caches(monkeypatch)
    monkeypatch.setenv("DUCKRT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def embedded_strings(monkeypatch):
    """Every string that reaches the embedder."""
    strings = []
    embed_batch = embedder.embed_batch

    def record_batch(batch, name):
        strings.extend(batch)
        return embed_batch(batch, name)

    monkeypatch.setattr(embedder, "embed_batch", record_batch)
    return strings


@pytest.fixture
def offline_embedder_directory(monkeypatch):
    """Unload the embedder and make the Hub unreachable. Returns the directory of the embedder's files."""
    embed_texts(["downloads the embedder, if it is not cached"])
    clear_memory_caches(monkeypatch)
    embedder._load_embedder.cache_clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return Path(os.environ.get("DUCKRT_EMBEDDER") or embedder._find_cached_snapshot(DEFAULT_EMBEDDER))


@pytest.fixture
def empty_hub_cache(offline_embedder_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("DUCKRT_EMBEDDER", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def test_embed_texts_returns_semantic_unit_vectors():
    vectors = embed_texts(["dog", "puppy", "invoice"])
    assert (vectors.shape, vectors.dtype) == ((3, 384), np.float32)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-6)
    dog, puppy, invoice = vectors
    assert dog @ puppy > 0.6 > dog @ invoice


def test_empty_input_does_not_run_the_embedder(embedded_strings):
    assert embed_texts([]).shape == embed_names([]).shape == (0, 384)
    assert not embedded_strings


def test_embed_texts_is_independent_of_the_batch(monkeypatch):
    strings = ["a", "", "a longer string, which pads the others " * 5, "nul \0 and 🦆"]
    expected = embed_texts(strings)
    clear_memory_caches(monkeypatch)
    np.testing.assert_allclose([embed_texts([string])[0] for string in strings], expected, atol=1e-6, rtol=0)


def test_embed_texts_embeds_each_text_once_and_writes_no_files(embedded_strings, cache_directory):
    completed_counts = []
    embed_texts(["x", "y", "x"], on_batch=completed_counts.append)
    embed_texts(["y", "z"])
    assert sorted(embedded_strings) == ["x", "y", "z"]
    assert completed_counts == [2]
    assert not cache_directory.exists()


def test_parallel_tasks_embed_each_text_once(embedded_strings, monkeypatch):
    monkeypatch.setattr(text_embeddings, "MAX_BATCH_STRINGS", 2)
    strings = list("abcdef")
    with Scheduler(3).activate():
        first, *others = map_parallel(embed_texts, [strings] * 3)
    assert sorted(embedded_strings) == strings
    np.testing.assert_array_equal(others, [first] * 2)


def test_embed_texts_matches_the_library():
    strings = ["a longer string, which pads the others " * 30, " A b ", "", "one two three four five six seven"]
    model = embedder._load_embedder(DEFAULT_EMBEDDER, embedder.get_fingerprint(DEFAULT_EMBEDDER))
    np.testing.assert_allclose(embed_texts(strings), model.encode(strings), atol=1e-6)


def test_embed_texts_bounds_text_length_and_cache_size(embedded_strings, monkeypatch):
    monkeypatch.setattr(text_embeddings, "_text_cache", text_embeddings._VectorCache(2))
    assert len(embed_texts(["word " * 10**6, "a", "b", "c"])) == 4
    assert max(map(len, embedded_strings)) == text_embeddings.MAX_CHARACTERS
    assert len(text_embeddings._text_cache.vectors) == 2


def test_embed_names_reads_the_disk_cache_without_importing_the_embedder():
    script = (
        f"import sys; from duckrt.model.text_embeddings import embed_names; vectors = embed_names({NAMES!a});"
        "assert not {'torch', 'sentence_transformers'} & set(sys.modules);"
        "sys.stdout.buffer.write(vectors.tobytes())"
    )
    expected = embed_names(NAMES)
    assert subprocess.check_output([sys.executable, "-c", script]) == expected.tobytes()


@pytest.mark.parametrize("byte_count", [0, 7, 768])
def test_embed_names_repairs_a_truncated_cache_file(byte_count, cache_directory, monkeypatch):
    expected = embed_names(NAMES)
    for path in cache_directory.glob("names/*"):
        path.write_bytes(path.read_bytes()[:byte_count])
    clear_memory_caches(monkeypatch)
    np.testing.assert_allclose(embed_names(NAMES), expected, atol=1e-6)
    assert [path.stat().st_size for path in cache_directory.glob("names/*")] == [4 * 384] * 3


def test_embed_names_tolerates_an_unwritable_cache(cache_directory):
    cache_directory.touch()
    assert embed_names(NAMES).shape == (4, 384)


@pytest.mark.skipif(sys.platform == "win32", reason="the documented paths are for Linux and macOS")
def test_cache_directory_is_the_documented_path(tmp_path, monkeypatch):
    monkeypatch.delenv("DUCKRT_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert get_cache_directory() == tmp_path / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "duckrt"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert get_cache_directory() == tmp_path / "xdg" / "duckrt"


def test_cached_embedder_loads_offline_and_silently(offline_embedder_directory, capfd, recwarn):
    capfd.readouterr()
    embed_texts(["quiet"])
    assert capfd.readouterr() == ("", "")
    assert not recwarn


def test_failed_download_explains_how_to_supply_a_directory(offline_embedder_directory, empty_hub_cache, monkeypatch):
    with pytest.raises(ResourceError, match=f"not cached.*--revision {PINNED_REVISION}.*DUCKRT_EMBEDDER=<directory>"):
        embed_names(NAMES)
    monkeypatch.setenv("DUCKRT_EMBEDDER", str(offline_embedder_directory))
    assert embed_names(NAMES).shape == (4, 384)


def test_download_requests_the_pinned_revision_and_reports_its_error(empty_hub_cache, monkeypatch):
    def fail_download(repo, revision, allow_patterns):
        raise OSError(f"No space left on device for {revision}")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail_download)
    with pytest.raises(ResourceError, match=f"could not be downloaded: No space left on device for {PINNED_REVISION}"):
        embed_names(NAMES)


def test_corrupt_cached_embedder_is_not_reported_as_missing(offline_embedder_directory, empty_hub_cache):
    snapshot = empty_hub_cache / f"models--{DEFAULT_EMBEDDER.replace('/', '--')}" / "snapshots" / PINNED_REVISION
    shutil.copytree(offline_embedder_directory, snapshot, ignore=shutil.ignore_patterns("*.safetensors"))
    (snapshot / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(ResourceError, match="Cannot load the text embedder from .*snapshots.*SafetensorError"):
        embed_names(NAMES)


def test_failed_import_is_not_reported_as_a_missing_embedder(offline_embedder_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(ResourceError, match="Cannot import sentence-transformers: .*sentence_transformers"):
        embed_names(NAMES)


@pytest.mark.parametrize(("directory_name", "message"), [("absent", "not a directory"), ("", "does not hold")])
def test_invalid_embedder_directory_is_rejected(directory_name, message, tmp_path, monkeypatch):
    monkeypatch.setenv("DUCKRT_EMBEDDER", str(tmp_path / directory_name))
    with pytest.raises(ResourceError, match=message):
        embed_names(NAMES)
