"""The caller's security and spill settings, which also apply to the workspace and to the files that a call reads."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from duckrt.common.errors import DuckrtError
from duckrt.common.model_options import ModelOptions
from duckrt.common.sql_text import join_with_commas

_DEFAULT_TEMP_SUFFIX = ".tmp"


def to_settable_size(formatted_size: str) -> str:
    """Convert the value of a size setting to one that SET accepts. DuckDB prints 'no limit' in PiB, and rejects PiB."""
    return "-1" if formatted_size.endswith("PiB") else formatted_size


@dataclass(frozen=True)
class AccessSettings:
    """Each field holds the DuckDB setting of the same name, and defaults to DuckDB's default."""

    temp_directory: str = _DEFAULT_TEMP_SUFFIX
    max_temp_directory_size: str = "90% of available disk space"
    temp_file_encryption: bool = False
    force_mbedtls_unsafe: bool = False
    autoinstall_known_extensions: bool = True
    autoload_known_extensions: bool = True
    allow_community_extensions: bool = True
    allowed_directories: Sequence[str] = ()
    allowed_paths: Sequence[str] = ()
    enable_external_access: bool = True

    @classmethod
    def build_select_sql(cls) -> str:
        """Return an expression for the current settings, as a JSON object of the constructor's arguments."""
        pairs = join_with_commas(f"'{field.name}', current_setting('{field.name}')" for field in fields(cls))
        return f"json_object({pairs})"

    def get_spill_root(self) -> Path | None:
        """Return the directory in which a workspace makes its spill directory, or None if spilling is disabled."""
        if not self.temp_directory:
            return None
        # DuckDB's default is in the working directory or beside the database file, and either may be read-only.
        database_path = self.temp_directory.removesuffix(_DEFAULT_TEMP_SUFFIX)
        if database_path != self.temp_directory and (not database_path or Path(database_path).is_file()):
            return Path(tempfile.gettempdir())
        return Path(self.temp_directory).expanduser().absolute()

    def get_workspace_settings(self) -> dict[str, object]:
        """Return the settings that differ from their defaults, except `temp_directory`, in a valid order for SET."""
        settings = {
            field.name: value
            for field in fields(self)
            if (value := getattr(self, field.name)) not in (field.default, []) and field.name != "temp_directory"
        }
        if "max_temp_directory_size" in settings:
            settings["max_temp_directory_size"] = to_settable_size(self.max_temp_directory_size)
        return settings

    def check_model_access(self, model: str) -> None:
        """Raise DuckrtError if reading the checkpoint `model` needs access that the caller has disabled."""
        if self.enable_external_access or model == ModelOptions.model:
            return
        directory = Path(model).expanduser().resolve()
        is_allowed = any(directory.is_relative_to(Path(allowed).resolve()) for allowed in self.allowed_directories)
        # A name that is not a directory would be looked up on the Hub.
        if not (is_allowed and directory.is_dir()):
            raise DuckrtError(
                f"Model '{model}' cannot be read, because enable_external_access is false. Use the built-in model, "
                "or add the model's directory to allowed_directories before disabling access."
            )
