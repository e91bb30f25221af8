"""Tell a whole file from one whose writer was interrupted. Nothing is unpickled, and no tensor is read."""

from __future__ import annotations

import json
import pickletools
import re
import zipfile
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from collections.abc import Iterator
    from pathlib import Path

MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
TORCH_FILE = re.compile(r".*\.(pt|pth|ckpt|bin|tar|torch|pkl)([.\-_]?\d+)?")


class TorchContents(NamedTuple):
    """What a `torch.save` file holds."""

    words: frozenset[str]  # every short string in it, such as the keys of its dicts and the names of its classes
    has_tensors: bool


def is_whole(file: Path) -> bool | None:
    """Return None for a format in which that cannot be seen. The content tells the format, except for safetensors."""
    try:
        if is_torch_file(file):
            return _is_whole_torch_file(file)
        return _is_whole_safetensors(file) if file.suffix == ".safetensors" else None
    except Exception:  # the readers of archives and pickles have many different errors for a damaged one
        return False


def torch_contents(file: Path) -> TorchContents:
    """The file must be whole. Otherwise this may raise anything."""
    with zipfile.ZipFile(file) as archive:
        with archive.open(next(name for name in archive.namelist() if name.endswith("/data.pkl"))) as member:
            member._expected_crc = None  # type: ignore[attr-defined]
            operations = [(opcode.name, argument) for opcode, argument, _ in pickletools.genops(member.read())]
    words = frozenset(argument for _, argument in operations if isinstance(argument, str) and len(argument) < 200)
    return TorchContents(words, any(name == "BINPERSID" for name, _ in operations))


def is_torch_file(path: Path) -> bool:
    """`torch.save` writes a zip archive that begins with data.pkl. A file that it has only just opened is empty."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(512)
    if head.startswith(b"PK\3\4") and b"/data.pkl" in head:
        return True
    return len(head) < 512 and b"PK\3\4".startswith(head[:4]) and bool(TORCH_FILE.fullmatch(path.name))


def _is_whole_torch_file(path: Path) -> bool:
    """When an exception interrupts `torch.save`, it still closes the archive properly, with tensors missing."""
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        if "data.pkl" not in members:
            return False
        with archive.open(members["data.pkl"]) as member:
            member._expected_crc = None  # type: ignore[attr-defined]  # PyTorch can be told to leave checksums out
            return all(f"data/{key}" in members for key in _storage_keys(member.read()))


def _storage_keys(pickle: bytes) -> Iterator[str]:
    """Each tensor refers to its record as ("storage", type, key, device, size), and only the key is all digits."""
    memo: dict[object, object] = {}
    top: object = None
    key = ""
    for opcode, argument, _ in pickletools.genops(pickle):
        if opcode.name.endswith("PUT") or opcode.name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = top
        elif opcode.name == "BINPERSID":
            yield key
        elif opcode.name != "FRAME":
            top = memo.get(argument) if opcode.name.endswith("GET") else argument
            key = top if isinstance(top, str) and top.isdigit() else key


def _is_whole_safetensors(path: Path) -> bool:
    """Its header's length comes first, and the header says where each tensor ends."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)))
        ends = (tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__")
        return bool(file.tell() + max(ends, default=0) <= size)
