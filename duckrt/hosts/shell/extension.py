"""Compiles shim.c on first use, so that the package itself is pure Python and installs without a compiler."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from duckrt.common.errors import DuckrtError
from duckrt.model.text_embeddings import get_cache_directory

SHIM_SOURCE = Path(__file__).with_name("shim.c")
FOOTER_FIELD_BYTES = 32
SIGNATURE_BYTES = 256
C_API_VERSION = "v1.2.0"


def _find_compiler() -> list[str]:
    for command in filter(None, (os.environ.get("CC"), "cc", "gcc", "clang")):
        arguments = shlex.split(command)
        if arguments and shutil.which(arguments[0]):
            return arguments
    hint = "Run `xcode-select --install`" if sys.platform == "darwin" else "Install gcc or clang, or set CC"
    raise DuckrtError(f"The shell needs a C compiler once, to build a small extension. {hint}.")


def _build_footer(shell: Path) -> bytes:
    """Build the metadata that ends an extension file: eight fields in reverse order, and an empty signature."""
    platform_query = subprocess.run(
        [shell, "-no-init", "-list", "-noheader", "-c", "PRAGMA platform"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if platform_query.returncode:
        raise DuckrtError(f"The DuckDB shell at {shell} does not run: {platform_query.stderr.strip()}")
    # Three unused fields, then the ABI, the extension's version, the API's version, the platform, the magic value.
    fields = ["", "", "", "C_STRUCT", "0", C_API_VERSION, platform_query.stdout.strip(), "4"]
    return b"".join(field.encode().ljust(FOOTER_FIELD_BYTES, b"\0") for field in fields) + bytes(SIGNATURE_BYTES)


def _compile_extension(shell: Path, extension_path: Path) -> None:
    command = [*_find_compiler(), "-O2", "-shared", "-fPIC", "-pthread", str(SHIM_SOURCE), "-o"]
    extension_path.parent.mkdir(parents=True, exist_ok=True)
    # Built in a temporary directory and then renamed, since two shells may start at once.
    with tempfile.TemporaryDirectory(dir=extension_path.parent) as build_directory:
        library = Path(build_directory, extension_path.name)
        compilation = subprocess.run([*command, library], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if compilation.returncode:
            raise DuckrtError(
                f"{command[0]} could not build the shell's extension. Set CC to a working C compiler.\n"
                f"{compilation.stderr.strip()}"
            )
        library.write_bytes(library.read_bytes() + _build_footer(shell))
        library.replace(extension_path)


def get_extension_path(shell: Path) -> Path:
    """Return the cached extension for this source and platform, compiling it if needed."""
    machine = f"{sys.platform} {platform.machine()}"
    digest = hashlib.sha256(SHIM_SOURCE.read_bytes() + machine.encode()).hexdigest()[:16]
    cache_directory = get_cache_directory()
    extension_path = cache_directory / "shell" / digest / "duckrt.duckdb_extension"
    try:
        if not extension_path.exists():
            _compile_extension(shell, extension_path)
    except OSError as error:
        raise DuckrtError(
            f"The shell's extension cannot be saved in {cache_directory} ({error.strerror}). "
            "Set DUCKRT_CACHE to a writable directory."
        ) from None
    return extension_path
