"""Locates the files of a checkpoint: in the package, in a directory or on the Hub. Imports no torch."""

import json
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from duckrt.common.errors import DuckrtError, format_suggestion
from duckrt.model.config import ModelConfig, config_from_json

BASE_MODEL_DIRECTORY = Path(__file__).parent / "base"
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
KNOWN_MODELS = ("base", "stanford-star/rt-j", "stanford-star/rt-plurel")
HUB_ID_PATTERN = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?")
MAX_CAUSE_LENGTH = 120  # characters of a library's error message that are quoted

# The legacy published layout has one checkpoint for each task type.
TASK_SUBFOLDERS = {"binary": "classification", "regression": "regression"}


@dataclass(frozen=True)
class CheckpointSource:
    """The location of one checkpoint. Its config is on disk; its weights are downloaded on demand."""

    name: str
    config_path: Path
    repo: str | None = None
    subfolder: str = ""

    def read_config(self) -> ModelConfig:
        return config_from_json(self._read_config_bytes(), self.name)

    def fetch_weights(self) -> Path:
        """Return the path of the weights, after downloading them if they are not cached."""
        filename = json.loads(self._read_config_bytes()).get("checkpoint_file") or WEIGHTS_FILE
        if not re.fullmatch(r"[\w.-]+\.safetensors", str(filename)):
            raise DuckrtError(
                f"Model '{self.name}' has checkpoint_file '{filename}', but duckrt reads only a "
                f"safetensors file in the directory of {CONFIG_FILE}. Convert the weights to {WEIGHTS_FILE}."
            )
        path: Path | None = self.config_path.with_name(filename)
        if self.repo and path and not path.is_file():
            # A cached snapshot is named after its commit, so the weights match the config that was read.
            commit = self.config_path.parents[1 if self.subfolder else 0].name
            path = _download_file(self.name, self.repo, commit, self.subfolder, filename)
        if path is None or not path.is_file():
            raise DuckrtError(
                f"Model '{self.name}' has no {filename} in the directory of its {CONFIG_FILE}. "
                "Download or save the model again; duckrt reads only safetensors."
            )
        return path

    def _read_config_bytes(self) -> bytes:
        try:
            return self.config_path.read_bytes()
        except OSError as error:
            raise DuckrtError(f"Cannot read '{self.config_path}': {error.strerror}. Check its permissions.") from error


def read_config(name: str, task: str = "binary") -> ModelConfig:
    return find_checkpoint(name, task).read_config()


def read_embedding_width(name: str = "base") -> int:
    """Return the width of the model's target states."""
    return read_config(name).d_model


def find_checkpoint(name: str, task: str = "binary") -> CheckpointSource:
    """`name` is 'base', a directory, or a Hub id with an optional '@revision'."""
    if task not in TASK_SUBFOLDERS:
        raise DuckrtError(f"Unknown task '{task}'. {format_suggestion(task, TASK_SUBFOLDERS)}")
    subfolders = ("", TASK_SUBFOLDERS[task])
    directory = BASE_MODEL_DIRECTORY if name == "base" else Path(name).expanduser()
    if name and directory.is_dir():
        for subfolder in subfolders:
            if (directory / subfolder / CONFIG_FILE).is_file():
                return CheckpointSource(name, directory / subfolder / CONFIG_FILE)
    elif hub_id := HUB_ID_PATTERN.fullmatch(name):
        if source := _find_hub_checkpoint(name, hub_id["repo"], hub_id["revision"], subfolders):
            return source
    elif name != "base":
        hint = f"Pass the directory that holds {CONFIG_FILE}." if directory.is_file() else _suggest_model(name)
        raise DuckrtError(
            f"Model '{name}' is not 'base', a directory, or a Hub id such as 'stanford-star/rt-j'. {hint}"
        )
    if name == "base":
        raise DuckrtError(f"The built-in model is missing from '{BASE_MODEL_DIRECTORY}'. Reinstall duckrt.")
    raise DuckrtError(
        f"Model '{name}' has no {CONFIG_FILE}, in its root or in {TASK_SUBFOLDERS[task]}/. "
        f"Pass a model that holds {CONFIG_FILE} and {WEIGHTS_FILE}."
    )


def summarize_error(error: Exception) -> str:
    """Return the start of the first line of a library's error message."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:MAX_CAUSE_LENGTH].rstrip(".") or type(error).__name__


def _find_hub_checkpoint(
    name: str, repo: str, revision: str | None, subfolders: tuple[str, ...]
) -> CheckpointSource | None:
    # The cache is searched first, so that a model in use needs no network and does not change.
    for cache_only in (True, False):
        for subfolder in subfolders:
            if path := _download_file(name, repo, revision, subfolder, CONFIG_FILE, cache_only):
                return CheckpointSource(name, path, repo, subfolder)
    return None


def _suggest_model(name: str) -> str:
    """Suggest a known model, because users often omit its organization."""
    models_by_short_name = {model.rpartition("/")[2]: model for model in KNOWN_MODELS}
    matches = get_close_matches(name.lower(), models_by_short_name, n=1)
    return f"Did you mean '{models_by_short_name[matches[0]]}'?" if matches else "Check the path."


def _download_file(
    name: str, repo: str, revision: str | None, subfolder: str, filename: str, cache_only: bool = False
) -> Path | None:
    """Return the path of the file in the Hub cache, or None if the file does not exist."""
    from huggingface_hub import errors, hf_hub_download

    try:
        path = hf_hub_download(repo, filename, subfolder=subfolder, revision=revision, local_files_only=cache_only)
    except Exception as error:  # the Hub client also raises the exceptions of its HTTP library
        if cache_only:
            return None
        if isinstance(error, errors.GatedRepoError):
            cause = "it is gated, so accept its terms on the Hub and set HF_TOKEN"
        elif isinstance(error, errors.RevisionNotFoundError):
            cause = f"it has no revision '{revision}'"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            cause = "there is no such directory, and no such public model on the Hub"
        elif isinstance(error, errors.LocalEntryNotFoundError):
            cause = "the Hub is unreachable or refused the request"
        elif isinstance(error, errors.EntryNotFoundError):
            return None
        else:
            cause = summarize_error(error)
        raise DuckrtError(
            f"Cannot download model '{name}': {cause}. Check the name, or copy its {CONFIG_FILE} and "
            f"{WEIGHTS_FILE} to a directory and pass model := '<directory>'."
        ) from error
    return Path(path)
