"""Stages the parts' files beside the output directory, and publishes them with one rename."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from duckrt.common.errors import DuckrtError


@contextmanager
def create_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary sibling of `output_directory`, which is therefore on the same file system."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise DuckrtError(f"'{output_directory}' already exists. Give a new or empty directory for the scores.")
    staging_directory = output_directory.with_name(f".{output_directory.name}-{uuid.uuid4().hex[:8]}")
    try:
        staging_directory.mkdir(parents=True)
    except OSError as error:
        raise DuckrtError(
            f"Cannot write in '{output_directory.parent}': {error.strerror}. Choose another directory."
        ) from None
    try:
        yield staging_directory
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def publish_parts(part_paths: Sequence[Path], staging_directory: Path, output_directory: Path) -> None:
    """Move `part_paths` to `output_directory`, numbered in order. If the last rename fails, the files are kept."""
    # Outside `staging_directory`, which is always deleted.
    complete_directory = staging_directory.with_name(f"{staging_directory.name}-complete")
    complete_directory.mkdir()
    for index, path in enumerate(part_paths):
        path.rename(complete_directory / f"part-{index:05}.parquet")
    try:
        if output_directory.is_dir():
            # Windows does not rename onto an existing directory, even an empty one.
            output_directory.rmdir()
        complete_directory.rename(output_directory)
    except OSError as error:
        raise DuckrtError(
            f"Cannot move the scores to '{output_directory}': {error.strerror}. They are in '{complete_directory}'."
        ) from None
