import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import duckdb
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from duckrt.common.errors import DuckrtError
from duckrt.model import sources
from duckrt.model.checkpoints import MODEL_CACHE_SIZE, load_model, model_from_bytes, model_to_bytes, save_model
from duckrt.model.config import SIZE_FIELDS
from duckrt.model.sources import read_config, read_embedding_width
from tests.support.random_models import (
    BUILTIN_STYLE_CONFIG,
    RTJ_STYLE_CONFIG,
    create_random_cells,
    create_random_model,
)


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0, check_device=False)


def write_published_checkpoint(directory, seed=0, is_legacy=False):
    """Write a checkpoint as the official package does, and return its model."""
    model = create_random_model(RTJ_STYLE_CONFIG, seed).bfloat16()
    tensors = model.state_dict()
    if is_legacy:
        tensors |= {name.replace("number", "boolean"): x.clone() for name, x in tensors.items() if "number" in name}
    directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors, directory / "model.safetensors")
    sizes = {name: getattr(RTJ_STYLE_CONFIG, name) for name in SIZE_FIELDS}
    document = {
        "embedding_model" if is_legacy else "embedder": "all-MiniLM-L12-v2",
        "d_text": sizes["d_text"],
        "model": {**sizes, "loss_fn": "huber"},
    }
    (directory / "config.json").write_text(json.dumps(document))
    return model.float()


def edit_config(directory, top_level=(), **model_values):
    document = json.loads((directory / "config.json").read_text())
    document["model"].update(model_values)
    (directory / "config.json").write_text(json.dumps(document | dict(top_level)))


@pytest.mark.slow
def test_model_round_trips_through_files_and_bytes(tmp_path):
    model = create_random_model(BUILTIN_STYLE_CONFIG)
    cells = create_random_cells(BUILTIN_STYLE_CONFIG)
    save_model(model, tmp_path / "new")
    assert sorted(os.listdir(tmp_path / "new")) == ["config.json", "model.safetensors"]
    for loaded in (load_model(str(tmp_path / "new"), device="cpu"), model_from_bytes(model_to_bytes(model), "cpu")):
        assert loaded.config == BUILTIN_STYLE_CONFIG
        torch.testing.assert_close(loaded(cells), model(cells))


def test_load_model_reads_base_from_the_package_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "BASE_MODEL_DIRECTORY", tmp_path)
    with pytest.raises(DuckrtError, match="Reinstall"):
        load_model("base")
    save_model(create_random_model(BUILTIN_STYLE_CONFIG), tmp_path)
    assert load_model("base").config == read_config("base") == BUILTIN_STYLE_CONFIG
    assert read_embedding_width() == BUILTIN_STYLE_CONFIG.d_model


def test_load_model_shares_one_model_between_tasks_in_the_current_layout(tmp_path):
    model = write_published_checkpoint(tmp_path)
    assert read_config(str(tmp_path)) == RTJ_STYLE_CONFIG
    assert load_model(str(tmp_path), "binary") is load_model(str(tmp_path), "regression")
    assert_same_weights(load_model(str(tmp_path)), model)


def test_load_model_selects_the_task_subfolder_in_the_legacy_layout(tmp_path):
    classifier = write_published_checkpoint(tmp_path / "classification", seed=1, is_legacy=True)
    regressor = write_published_checkpoint(tmp_path / "regression", seed=2, is_legacy=True)
    assert_same_weights(load_model(str(tmp_path), "binary"), classifier)
    assert_same_weights(load_model(str(tmp_path), "regression"), regressor)


def test_load_model_reloads_changed_weights_with_the_same_mtime(tmp_path):
    weights_path = tmp_path / "model.safetensors"
    save_model(create_random_model(BUILTIN_STYLE_CONFIG), tmp_path)
    original_model = load_model(str(tmp_path))
    original_stat = weights_path.stat()
    new_model = create_random_model(BUILTIN_STYLE_CONFIG, seed=1)
    weights_path.write_bytes(model_to_bytes(new_model))
    os.utime(weights_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert_same_weights(load_model(str(tmp_path)), new_model)
    assert_same_weights(original_model, create_random_model(BUILTIN_STYLE_CONFIG))


def test_load_model_evicts_the_least_recently_used_model(tmp_path):
    names = [str(tmp_path / str(index)) for index in range(MODEL_CACHE_SIZE + 1)]
    for name in names:
        save_model(create_random_model(RTJ_STYLE_CONFIG), name)
    models = [load_model(name) for name in names[:-1]]
    load_model(names[0])
    load_model(names[-1])
    assert load_model(names[0]) is models[0]
    assert load_model(names[1]) is not models[1]


@pytest.mark.slow
def test_torch_free_modules_do_not_import_torch(tmp_path):
    write_published_checkpoint(tmp_path)
    script = (
        "import sys; from duckrt.model import channels, checkpoints, examples, sources, text_embeddings;"
        "sources.read_config(sys.argv[1]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def truncate_file(path, byte_count):
    path.write_bytes(path.read_bytes()[:byte_count])


def write_nan_weights(directory):
    model = create_random_model(RTJ_STYLE_CONFIG)
    model.norm_out.scale.data[0] = torch.nan
    save_model(model, directory)


def write_weights_of_another_cell_style(directory):
    model = create_random_model(replace(RTJ_STYLE_CONFIG, cell_style="evidence"))
    (directory / "model.safetensors").write_bytes(model_to_bytes(model))


CORRUPTIONS_BY_MESSAGE = {
    "has no config.json": lambda directory: (directory / "config.json").unlink(),
    "has no model.safetensors": lambda directory: (directory / "model.safetensors").rename(directory / "model.pt"),
    "truncated": lambda directory: truncate_file(directory / "model.safetensors", -100),
    "are not safetensors": lambda directory: truncate_file(directory / "model.safetensors", 0),
    "is corrupt": lambda directory: truncate_file(directory / "config.json", 20),
    "lacks num_blocks": lambda directory: (directory / "config.json").write_text('{"model_type": "bert"}'),
    "d_ff must be an integer": lambda directory: edit_config(directory, d_ff="wide"),
    "multiple of num_heads": lambda directory: edit_config(directory, num_heads=5),
    "'blocks.2.*is missing": lambda directory: edit_config(directory, num_blocks=3),
    "'blocks.1.*is not part": lambda directory: edit_config(directory, num_blocks=1),
    r"shape \[48, 32\], not \[64, 32\]": lambda directory: edit_config(directory, d_ff=64),
    "format 99.*Upgrade": lambda directory: edit_config(directory, {"duckrt_format": 99}),
    "only a safetensors file": lambda directory: edit_config(directory, {"checkpoint_file": "model.pt"}),
    "finite": write_nan_weights,
    "trained with cell_style 'evidence'": write_weights_of_another_cell_style,
}


@pytest.mark.parametrize("message", CORRUPTIONS_BY_MESSAGE)
def test_load_model_reports_an_invalid_checkpoint_in_one_line(message, tmp_path):
    write_published_checkpoint(tmp_path)
    CORRUPTIONS_BY_MESSAGE[message](tmp_path)
    with pytest.raises(DuckrtError, match=message) as error:
        load_model(str(tmp_path))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [("bsae", "Did you mean 'base'"), ("rt-j", "'stanford-star/rt-j'\\?"), ("./no/where", "Check the path")],
)
def test_read_config_suggests_a_fix_for_an_unknown_name(name, message):
    with pytest.raises(DuckrtError, match=message):
        read_config(name)


def test_model_from_bytes_rejects_corrupt_data():
    data = model_to_bytes(create_random_model(BUILTIN_STYLE_CONFIG))
    for corrupt_data in (b"", b"not a model", data[:-1]):
        with pytest.raises(DuckrtError, match="truncated"):
            model_from_bytes(corrupt_data)


def test_save_model_reports_an_unwritable_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DuckrtError, match="Cannot save"):
        save_model(create_random_model(BUILTIN_STYLE_CONFIG), tmp_path / "file" / "model")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_model_to_bytes_rejects_an_int8_model(tmp_path):
    write_published_checkpoint(tmp_path)
    with pytest.raises(DuckrtError, match="int8 model cannot be saved"):
        model_to_bytes(load_model(str(tmp_path), device="cpu", precision="int8"))


def compute_commit_hash(revision):
    return sha256(revision.encode()).hexdigest()[:40]


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves /owner/repo/resolve/revision/file from repo/revision/file in the server's directory."""

    def do_HEAD(self):
        self.server.request_count += 1
        _, _, repo, _, revision, filename = self.path.split("/", 5)
        repo_directory = self.server.directory / repo
        revisions_by_commit = {compute_commit_hash(path.name): path.name for path in repo_directory.glob("*")}
        revision = revisions_by_commit.get(revision, revision)
        path = repo_directory / revision / filename
        required_paths = {
            "RepoNotFound": repo_directory,
            "RevisionNotFound": repo_directory / revision,
            "EntryNotFound": path,
        }
        error_code = next((code for code, required in required_paths.items() if not required.exists()), None)
        body = b"" if error_code else path.read_bytes()
        if repo == "refused":
            self.send_response(403)
        elif error_code:
            self.send_response(404)
            self.send_header("X-Error-Code", error_code)
        else:
            self.send_response(200)
        self.send_header("X-Repo-Commit", compute_commit_hash(revision))
        self.send_header("ETag", sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.directory = tmp_path / "hub"
    server.request_count = 0
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url_template = f"http://127.0.0.1:{server.server_port}" + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield server
    server.shutdown()
    server.server_close()


def test_load_model_downloads_each_revision_and_layout_once(hub, tmp_path):
    current_model = write_published_checkpoint(hub.directory / "rt" / "main", seed=1)
    legacy_model = write_published_checkpoint(hub.directory / "rt" / "v1" / "regression", seed=2, is_legacy=True)
    assert read_config("lab/rt") == RTJ_STYLE_CONFIG
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
    for _ in range(2):
        hub.request_count = 0
        assert_same_weights(load_model("lab/rt"), current_model)
        assert_same_weights(load_model("lab/rt@v1", "regression"), legacy_model)
    assert hub.request_count == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lab/absent", "no such public model.*directory"),
        ("lab/rt@v9", "no revision 'v9'"),
        ("lab/refused", "refused.*directory"),
        ("lab/rt", "has no model.safetensors"),
    ],
)
def test_load_model_reports_the_cause_of_a_failed_download(hub, name, message):
    write_published_checkpoint(hub.directory / "rt" / "main")
    (hub.directory / "rt" / "main" / "model.safetensors").unlink()
    with pytest.raises(DuckrtError, match=message):
        load_model(name)


def test_predict_reports_a_refused_download(hub, shop):
    with pytest.raises(duckdb.Error, match="duckrt: Cannot download model 'lab/refused'.*directory"):
        shop.execute("FROM rt_predict('orders', 'qty', model := 'lab/refused')").fetchall()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_download_shows_progress_only_on_a_terminal(hub, capsys, monkeypatch, is_terminal):
    write_published_checkpoint(hub.directory / "rt" / "main")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    load_model("lab/rt")
    assert ("model.safetensors: 100%" in capsys.readouterr().err) == is_terminal
