"""Finds, loads and runs the sentence-transformers model. The libraries are imported on first use."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from duckrt.common.errors import ResourceError
from duckrt.model.config import DEFAULT_EMBEDDER
from duckrt.model.sources import summarize_error
from duckrt.model.threads import apply_thread_limit

DIRECTORY_VARIABLE = "DUCKRT_EMBEDDER"
KNOWN_WIDTHS = {DEFAULT_EMBEDDER: 384}

# The built-in model was trained on the embeddings of this commit, and cached vectors are valid only for it.
PINNED_REVISIONS = {DEFAULT_EMBEDDER: "a50ef00143b4d5391434df20ae11632588ac25be"}

# The repository also holds the same weights in several other formats.
DOWNLOAD_PATTERNS = ["*.json", "*.txt", "*.model", "*.safetensors"]
PADDING_MULTIPLE = 8  # tokens

# A tokenizer is not thread-safe.
_lock = threading.Lock()


def get_fingerprint(embedder: str) -> str:
    """Return the cache key of `embedder`. The key of a local directory changes with its files."""
    directory = _find_local_directory(embedder)
    if directory is None:
        return embedder
    files = sorted(path for path in directory.iterdir() if path.is_file())
    return repr((str(directory), [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]))


def get_embedding_width(embedder: str) -> int:
    return KNOWN_WIDTHS.get(embedder) or embed_batch([""], embedder).shape[1]


def embed_batch(strings: list[str], embedder: str) -> np.ndarray:
    """Return unit-length embeddings, [strings, width] float32.

    A string is padded by its own length alone, since the last bits of its embedding depend on the padding.
    """
    apply_thread_limit()
    with _lock:
        model = _load_embedder(embedder, get_fingerprint(embedder))
    token_counts = _tokenize(model, strings)["attention_mask"].sum(1).numpy()
    padded_lengths = np.minimum(-(-token_counts // PADDING_MULTIPLE) * PADDING_MULTIPLE, model.max_seq_length)
    groups = [
        _embed_padded(model, [strings[index] for index in np.flatnonzero(padded_lengths == length)], length)
        for length in np.unique(padded_lengths).tolist()
    ]
    vectors = np.concatenate(groups)[np.argsort(np.argsort(padded_lengths, kind="stable"))].astype(np.float64)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def _tokenize(model: Any, strings: list[str]) -> dict[str, Any]:
    prompt = model.prompts.get(model.default_prompt_name) or ""
    tokenize = getattr(model, "preprocess", model.tokenize)  # later versions of the library deprecate `tokenize`
    with _lock:
        return dict(tokenize([prompt + string for string in strings]))


def _embed_padded(model: Any, strings: list[str], length: int) -> np.ndarray:
    """`SentenceTransformer.encode` cannot set the padded length, or run outside the tokenizer's lock."""
    import torch

    inputs = {
        name: torch.nn.functional.pad(value, (0, length - value.shape[1])) if torch.is_tensor(value) else value
        for name, value in _tokenize(model, strings).items()
    }
    with torch.inference_mode():
        return model(inputs)["sentence_embedding"].numpy()


def _find_local_directory(embedder: str) -> Path | None:
    if configured := os.environ.get(DIRECTORY_VARIABLE):
        directory = Path(configured).expanduser()
        if not directory.is_dir():
            raise ResourceError(
                f"{DIRECTORY_VARIABLE} is '{configured}', which is not a directory. {_format_offline_hint(embedder)}"
            )
        return directory.resolve()
    return Path(embedder).resolve() if os.path.isdir(embedder) else None


def _format_offline_hint(embedder: str) -> str:
    revision_flag = f" --revision {PINNED_REVISIONS[embedder]}" if embedder in PINNED_REVISIONS else ""
    return (
        f"On a machine with internet access run `hf download {embedder}{revision_flag} --local-dir <directory>`, "
        f"copy the directory here, and set {DIRECTORY_VARIABLE}=<directory>."
    )


@lru_cache(maxsize=2)
def _load_embedder(embedder: str, fingerprint: str) -> Any:
    """`fingerprint` is only part of the cache key, so that a directory that changed is loaded again."""
    if directory := _find_local_directory(embedder):
        return _open_directory(directory, embedder)

    load_error = None
    if directory := _find_cached_snapshot(embedder):
        try:
            return _open_directory(directory, embedder)
        except ResourceError as error:  # the snapshot can be incomplete, and a download completes it
            load_error = error
    try:
        directory = _download_snapshot(embedder)
    except Exception as error:  # the Hub client also raises the exceptions of its HTTP library
        if load_error:
            raise load_error from load_error.__cause__
        raise ResourceError(
            f"The text embedder '{embedder}' is not cached, and could not be downloaded: {summarize_error(error)}. "
            f"{_format_offline_hint(embedder)}"
        ) from error
    return _open_directory(directory, embedder)


def _find_cached_snapshot(embedder: str) -> Path | None:
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(embedder, "modules.json", revision=PINNED_REVISIONS.get(embedder), local_files_only=True)
    except (OSError, ValueError):  # a cache miss, or a name that is not a Hub id
        return None
    return Path(path).parent


def _download_snapshot(embedder: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(embedder, revision=PINNED_REVISIONS.get(embedder), allow_patterns=DOWNLOAD_PATTERNS))


def _open_directory(directory: Path, embedder: str) -> Any:
    if not any(directory.glob("*.safetensors")):
        raise ResourceError(
            f"'{directory}' does not hold a sentence-transformers model in safetensors format. "
            f"{_format_offline_hint(embedder)}"
        )
    try:
        with _suppress_loading_output():
            from sentence_transformers import SentenceTransformer

            # Always the CPU, so that cached vectors do not depend on the device that computed them.
            model = SentenceTransformer(
                str(directory), device="cpu", local_files_only=True, model_kwargs={"use_safetensors": True}
            )
    except ImportError as error:
        raise ResourceError(
            f"Cannot import sentence-transformers: {summarize_error(error)}. Reinstall it and its dependencies."
        ) from error
    except Exception as error:  # each file has its own parser, with its own exception types
        raise ResourceError(
            f"Cannot load the text embedder from '{directory}': {type(error).__name__}: {summarize_error(error)}. "
            f"If its files are corrupt, replace them. {_format_offline_hint(embedder)}"
        ) from error
    return model.float().eval()  # independent of the host program's default dtype


@contextlib.contextmanager
def _suppress_loading_output() -> Iterator[None]:
    """Disable warnings, logging and progress bars, and then restore the host program's settings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from transformers.utils import logging

        verbosity = logging.get_verbosity()
        has_progress_bars = logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        if has_progress_bars:
            logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if has_progress_bars:
                logging.enable_progress_bar()
