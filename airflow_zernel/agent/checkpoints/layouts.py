"""Recognise checkpoints by their files, and tell a whole one from one whose writer was interrupted.

Nothing is unpickled, and no tensor is read.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickletools
import re
import zipfile
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

MAX_DEPTH, MAX_ENTRIES = 6, 50_000
MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
TORCH_FILE = re.compile(r".*\.(pt|pth|ckpt|bin|tar|torch|pkl)([.\-_]?\d+)?")
DRAFT = re.compile(r"^(\.|tmp[._-])|[._-](tmp|temp|part|partial|incomplete)(\.[a-z]+)?$")
# These are useful only together with the files beside them.
PART = re.compile(
    r"(training_args|optim|optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.\w+|.*_states\.pt"
    r"|pytorch_model.*|adapter_model.*"
)
TRAINER_FOLDER = re.compile(r"checkpoint-\d+")
TRAINER_PART = re.compile(r"(adapter_)?config\.json|train(er|ing)_.*|.*\.safetensors|pytorch_model.*|global_step\d+")


class Checkpoint(NamedTuple):
    """A file or a folder that looks like a checkpoint. It may be only half written."""

    path: Path
    written: int  # nanoseconds, by the file system's clock
    check: Callable[[Path], bool]

    def is_whole(self) -> bool:
        try:
            return self.check(self.path)
        except Exception:  # the readers of archives and pickles have many different errors for a damaged one
            return False


def find(root: Path) -> list[Checkpoint]:
    """Return everything below `root` that looks like a checkpoint, whole or not."""
    found, folders, entries = [], deque([(root, 0)]), 0
    while folders and entries < MAX_ENTRIES:
        folder, depth = folders.popleft()
        with contextlib.suppress(OSError):  # a script may be deleting old ones
            if checkpoint := recognise(folder):
                found.append(checkpoint)
                continue
            for entry in list(os.scandir(folder)):
                entries += 1
                if DRAFT.search(entry.name):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    if depth < MAX_DEPTH:
                        folders.append((Path(entry), depth + 1))
                elif ("." not in entry.name or TORCH_FILE.fullmatch(entry.name)) and not PART.fullmatch(entry.name):
                    with contextlib.suppress(OSError):
                        found += filter(None, [recognise(Path(entry))])
    return found


def recognise(path: Path) -> Checkpoint | None:
    if not path.is_dir():
        return Checkpoint(path, _written(path), _is_whole_torch_file) if _is_torch_file(path) else None
    names = os.listdir(path)
    if TRAINER_FOLDER.fullmatch(path.name) and any(map(TRAINER_PART.fullmatch, names)):
        last, check = "trainer_state.json", _is_whole_trainer_folder
    elif any(name.endswith(".distcp") for name in names):
        last, check = ".metadata", _is_whole_distributed_folder
    else:
        return None
    return Checkpoint(path, _written(path / last if last in names else path), check)


def _written(path: Path) -> int:
    return path.stat().st_mtime_ns


def _is_torch_file(path: Path) -> bool:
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


def _has_whole_files(folder: Path) -> bool:
    """After a power cut, a small file that was written last can be whole while a large one before it is not."""
    archives = filter(_is_torch_file, folder.rglob("*"))
    return all(map(_is_whole_torch_file, archives)) and all(map(_is_whole_safetensors, folder.rglob("*.safetensors")))


def _is_whole_trainer_folder(folder: Path) -> bool:
    """Rank 0 writes the Trainer's state last, but does not wait for the other ranks' random states."""
    return "global_step" in json.loads((folder / "trainer_state.json").read_bytes()) and _has_whole_files(folder)


def _is_whole_distributed_folder(folder: Path) -> bool:
    """The metadata comes after every shard. A newer shard belongs to a save that was overwriting this one."""
    finished = _written(folder / ".metadata")
    return all(_written(shard) <= finished for shard in folder.glob("*.distcp")) and _has_whole_files(folder)
