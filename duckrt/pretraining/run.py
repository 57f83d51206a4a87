"""One pretraining run, from mining to the saved model, in one process or in each process of `torchrun`."""

import logging
import os
from pathlib import Path

import torch
import torch.distributed as dist

from duckrt.common.errors import DuckrtError
from duckrt.common.files import write_atomically
from duckrt.model.checkpoints import save_model
from duckrt.model.devices import select_device
from duckrt.pretraining.config import TrainingConfig
from duckrt.pretraining.corpus import Corpus
from duckrt.pretraining.shards import list_shards, write_missing_shards
from duckrt.pretraining.trainer import STATE_FILE_NAME, initialize_model, train_model

SETTINGS_FILE_NAME = "pretrain.yaml"


def run_pretraining(
    config: TrainingConfig,
    databases: list[Path],
    output_directory: Path,
    examples_directory: Path,
    device_name: str | None,
    thread_count: int,
    should_mine: bool = True,
    should_train: bool = True,
) -> None:
    """Start or resume the run in `output_directory`. `thread_count` is the total of this machine's processes."""
    logging.getLogger("duckrt").setLevel(logging.ERROR)  # notices about mined queries are not actionable
    rank = int(os.environ.get("RANK", 0))
    process_count = int(os.environ.get("WORLD_SIZE", 1))
    is_distributed = process_count > 1
    settings = f"{config.to_yaml()}# databases: {[path.name for path in databases]}, processes: {process_count}\n"
    _check_output_directory(output_directory, settings)

    device = select_device(device_name)
    if is_distributed:
        device = _initialize_process_group(device)
    process_thread_count = max(thread_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    torch.set_num_threads(process_thread_count)

    model = initialize_model(config)
    write_atomically(output_directory / SETTINGS_FILE_NAME, settings.encode())
    if not (output_directory / STATE_FILE_NAME).exists():
        save_model(model, output_directory)  # mining reads its config to encode the contexts

    shards = list_shards(databases, config)
    if should_mine:
        own_shards = shards[rank::process_count]
        write_missing_shards(own_shards, examples_directory, config, output_directory, process_thread_count)
    if is_distributed:
        dist.barrier()
    if should_train:
        train_model(model.to(device), Corpus.from_shards(shards, examples_directory, config), config, output_directory)
    if is_distributed:
        dist.destroy_process_group()
    if rank == 0 and should_train:
        print(f"Done. Use it with model := '{output_directory}'.")


def _check_output_directory(directory: Path, settings: str) -> None:
    """Refuse a `directory` that holds a run with other `settings`, or a model from another source."""
    settings_path = directory / SETTINGS_FILE_NAME
    if settings_path.exists():
        if settings_path.read_text(encoding="utf-8") != settings:
            raise DuckrtError(
                f"'{directory}' holds a run with other settings: see {settings_path}. "
                "Repeat those settings, or use a new directory."
            )
    elif (directory / "config.json").exists():
        raise DuckrtError(f"'{directory}' already holds a model, which would be overwritten. Use a new directory.")


def _initialize_process_group(device: torch.device) -> torch.device:
    """Join the processes that `torchrun` started. Return this process's device."""
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device
