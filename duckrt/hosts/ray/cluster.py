"""Starts a private Ray instance on this machine, or connects to a cluster."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from unittest.mock import Mock, patch
from urllib.parse import urlsplit

from duckrt.common.errors import DuckrtError

# Ray has no argument that restricts it to loopback. The second variable does so by default on macOS and Windows.
ISOLATION_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Private names, which are the reason for the upper bound on Ray's version in pyproject.toml.
CLUSTER_FLAG = "ray._private.ray_constants.ENABLE_RAY_CLUSTER"
API_SERVER_LAUNCHER = "ray._private.node.Node.start_api_server"
LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
OBJECT_STORE_BYTES = 2**30  # holds only the fitted model; Ray's default is 30% of the memory

_INSTALL_HINT = 'In duckrt\'s source directory, run: pip install ".[ray]"'


def import_ray() -> ModuleType:
    try:
        import ray
    except ImportError:
        raise DuckrtError(f"Scoring in parts needs Ray. {_INSTALL_HINT}") from None
    return ray


def _build_isolation_error(ray: ModuleType, cause: str) -> DuckrtError:
    return DuckrtError(f"Ray {ray.__version__} cannot be restricted to this machine: {cause}. {_INSTALL_HINT}")


@contextmanager
def _isolate_ray(ray: ModuleType) -> Iterator[Mock]:
    """Keep Ray on loopback, with no usage statistics. Yield the mock that replaces API_SERVER_LAUNCHER."""
    with ExitStack() as patches:
        patches.enter_context(patch.dict(os.environ, ISOLATION_ENVIRONMENT))
        try:
            # Ray has already read this flag from the environment, on import.
            patches.enter_context(patch(CLUSTER_FLAG, False))
            # With no dashboard, this server only collects usage statistics. It queries the cloud providers'
            # metadata addresses even when those are disabled.
            launcher = patches.enter_context(patch(API_SERVER_LAUNCHER))
        except (AttributeError, ImportError) as error:
            raise _build_isolation_error(ray, str(error)) from None
        yield launcher


@contextmanager
def start_local_ray(cpu_count: int | None) -> Iterator[str]:
    """Run a private Ray instance, and yield its address."""
    ray = import_ray()
    with _isolate_ray(ray) as launcher:
        try:
            context = ray.init(
                "local",
                num_cpus=cpu_count,
                num_gpus=0,
                resources={"TPU": 0},  # detecting a TPU is another metadata request
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
            )
            address = context.address_info["gcs_address"]
            # Another version of Ray could keep the patched names and no longer use them.
            if urlsplit(f"//{address}").hostname not in LOOPBACK_HOSTS:
                raise _build_isolation_error(ray, f"it started on {address}")
            if not launcher.called:
                raise _build_isolation_error(ray, f"it did not call {API_SERVER_LAUNCHER}")
            yield address
        finally:
            ray.shutdown()


@contextmanager
def connect_to_ray(address: str | None, cpu_count: int | None) -> Iterator[ModuleType]:
    """Yield the connected `ray` module. If the caller has already started Ray, use it and leave it running."""
    ray = import_ray()
    if ray.is_initialized():
        if address:
            raise DuckrtError("This process is already connected to Ray. Omit `address` to use that cluster.")
        yield ray
    elif address is None:
        with start_local_ray(cpu_count):
            yield ray
    else:
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise DuckrtError(f"Cannot join Ray at '{address}': {reason}. Give its head node's HOST:PORT.") from None
        try:
            yield ray
        finally:
            ray.shutdown()
