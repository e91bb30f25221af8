"""Look into a pickle without running any of its code, and without holding its large values."""

from __future__ import annotations

import pickletools
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterator

MAX_TEXT_BYTES = 200
OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
# An argument of varying size begins with its length, in this many bytes.
LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


def operations(stream: IO[bytes]) -> Iterator[tuple[str, object]]:
    """Yield each opcode's name and its argument, which is None for bytes and for a long text.

    This raises if the pickle is cut. Otherwise it leaves the stream at the pickle's end.
    """
    while True:
        opcode = OPCODES[stream.read(1)]
        argument: object = None
        if opcode.arg and opcode.arg.n in LENGTH_BYTES:
            length = int.from_bytes(stream.read(LENGTH_BYTES[opcode.arg.n]), "little")
            if length > MAX_TEXT_BYTES:
                stream.seek(length, 1)
            else:
                content = stream.read(length)
                argument = content.decode(errors="replace") if "UNICODE" in opcode.name else None
        elif opcode.arg:
            argument = opcode.arg.reader(stream)
        yield opcode.name, argument
        if opcode.name == "STOP":
            return
