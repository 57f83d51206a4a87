"""The Python process behind a shell. It serves the shim's messages, and exits when the shell does."""

import os
import socket
import sys
from contextlib import suppress

import pyarrow as pa

from duckrt.common.errors import DuckrtError
from duckrt.hosts.shell.wire import ShimChannel, ShimMessage
from duckrt.runtime.service import Service


def _print_notice(text: str) -> None:
    with suppress(OSError):
        print(f"duckrt: {text}", file=sys.stderr, flush=True)


def _dispatch_message(service: Service, message: ShimMessage) -> pa.Array:
    """Evaluate the scalar function `message.name` on one chunk of arguments."""
    match message.name, message.decode_columns():
        case "_rt_plan", [payloads]:
            statements = [service.generate_statement(payload) for payload in payloads.to_pylist()]
            return pa.array(statements, pa.large_string())
        case "_rt_open", [payloads]:
            return pa.array([service.open_call(payload) for payload in payloads.to_pylist()], pa.int64())
        case "_rt_wait", [call_ids]:
            return pa.array([service.poll_call(call_id) for call_id in call_ids.to_pylist()], pa.int64())
        case "_rt_send", [call_ids, table_indices, *columns]:
            service.receive_rows(call_ids[0].as_py(), table_indices[0].as_py(), list(columns))
            return pa.nulls(message.row_count, pa.int64())
        case "_rt_bigint" | "_rt_double" | "_rt_varchar", [call_ids, column_indices, row_indices]:
            return service.fetch_values(call_ids[0].as_py(), column_indices[0].as_py(), row_indices)
    raise TypeError(f"{message.name} does not take {message.column_count} arguments")


def serve_shell(channel: ShimChannel) -> None:
    def read_catalog(sql: str) -> str:
        channel.send_text("query", sql)
        reply = channel.receive_message()
        if reply.name == "error":
            raise DuckrtError(reply.decode_text())
        return reply.decode_columns()[0][0].as_py()

    service = Service(read_catalog, _print_notice)
    with suppress(EOFError, ConnectionError):
        while True:
            message = channel.receive_message()
            try:
                channel.send_result(_dispatch_message(service, message))
            except Exception as error:
                channel.send_text("error", f"duckrt: An internal error: {type(error).__name__}: {error}")
    service.close()


if __name__ == "__main__":
    serve_shell(ShimChannel(socket.socket(fileno=int(sys.argv[1]))))
    # Unloading torch takes a second, and any reader of the shell's stderr would have to wait for it.
    os._exit(0)
