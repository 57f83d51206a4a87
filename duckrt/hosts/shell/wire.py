"""The message format between shim.c and the worker. Columns use Arrow's layout, so decoding copies nothing.

A message is a header (name, row count, column count, body size) and a body: either one zero-terminated text, or
the columns. A column is its DuckDB type id, a validity bitmap, and one word for each row. For text, those words
are offsets, and the characters follow. Every section is padded to a whole number of words.
"""

import socket
import struct
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

HEADER = struct.Struct("=16sIIQ")
WORD = struct.Struct("=Q")
ARROW_TYPE_BY_ID = {5: pa.int64(), 11: pa.float64(), 17: pa.large_string()}  # the ids of DuckDB's C API
ID_BY_ARROW_TYPE = {arrow_type: type_id for type_id, arrow_type in ARROW_TYPE_BY_ID.items()}


def _get_padding_size(size: int) -> int:
    return -size % WORD.size


@dataclass(frozen=True)
class ShimMessage:
    name: str
    row_count: int
    column_count: int
    body: bytearray

    def decode_text(self) -> str:
        return self.body.rstrip(b"\0").decode(errors="replace")

    def decode_columns(self) -> list[pa.Array]:
        body = pa.py_buffer(self.body)
        offset = 0

        def read_section(size: int) -> pa.Buffer:
            nonlocal offset
            section = body.slice(offset, size)
            offset += size + _get_padding_size(size)
            return section

        columns = []
        for _ in range(self.column_count):
            (type_id,) = WORD.unpack(read_section(WORD.size))
            arrow_type = ARROW_TYPE_BY_ID[type_id]
            validity = read_section((self.row_count + 7) // 8)
            if arrow_type == pa.large_string():
                text_offsets = read_section(WORD.size * (self.row_count + 1))
                (text_size,) = WORD.unpack_from(text_offsets, WORD.size * self.row_count)
                buffers = [validity, text_offsets, read_section(text_size)]
            else:
                buffers = [validity, read_section(WORD.size * self.row_count)]
            columns.append(pa.Array.from_buffers(arrow_type, self.row_count, buffers))
        return columns


def _encode_column(column: pa.Array) -> list[bytes]:
    """Return the column's sections, unpadded."""
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    # Concatenating removes any offset into the buffers.
    column = pa.concat_arrays([column.cast(pa.large_string()) if is_text else column])
    validity = np.packbits(column.is_valid().to_numpy(zero_copy_only=False), bitorder="little")
    words, *characters = (buffer.to_pybytes() if buffer else b"" for buffer in column.buffers()[1:])
    word_count = len(column) + 1 if is_text else len(column)
    return [WORD.pack(ID_BY_ARROW_TYPE[column.type]), validity.tobytes(), words[: WORD.size * word_count], *characters]


class ShimChannel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def receive_message(self) -> ShimMessage:
        """Raises EOFError once the shell has exited."""
        name, row_count, column_count, body_size = HEADER.unpack(self._read_bytes(HEADER.size))
        return ShimMessage(name.rstrip(b"\0").decode(), row_count, column_count, self._read_bytes(body_size))

    def send_text(self, name: str, text: str) -> None:
        self._send_message(name, [text.encode(errors="replace") + b"\0"])

    def send_result(self, column: pa.Array) -> None:
        self._send_message("result", _encode_column(column), row_count=len(column), column_count=1)

    def _read_bytes(self, size: int) -> bytearray:
        data = bytearray(size)
        remaining = memoryview(data)
        while remaining:
            received_size = self._connection.recv_into(remaining)
            if not received_size:
                raise EOFError
            remaining = remaining[received_size:]
        return data

    def _send_message(self, name: str, sections: list[bytes], row_count: int = 0, column_count: int = 0) -> None:
        body = b"".join(section + bytes(_get_padding_size(len(section))) for section in sections)
        self._connection.sendall(HEADER.pack(name.encode(), row_count, column_count, len(body)) + body)
