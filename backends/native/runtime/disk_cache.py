"""Keeping machine code on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pathlib
import tempfile

CACHE_BYTES = 200_000_000


def cache_folder() -> pathlib.Path | None:
    """The folder for compiled kernels; None if it cannot be made, or others could write to it."""
    try:
        root = os.environ.get("GRADSMITH_CACHE_DIR") or pathlib.Path(
            os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache", "gradsmith"
        )
        folder = pathlib.Path(root, "kernels")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return folder if is_private(folder.stat()) else None
    except (OSError, RuntimeError):
        return None


def is_private(status: os.stat_result) -> bool:
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def read_cached(path: pathlib.Path) -> bytes | None:
    """What `write_cached` stored; None if the file is missing, damaged or someone else's."""
    try:
        with open(path, "rb") as file:
            digest, content = file.read(32), file.read()
            if not is_private(os.fstat(file.fileno())):
                return None
    except OSError:
        return None
    if digest != hashlib.sha256(path.name.encode() + content).digest():
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def write_cached(path: pathlib.Path, content: bytes) -> None:
    """Store a whole file or none, then drop the least recently used ones beyond the limit."""
    with contextlib.suppress(OSError):  # a full disk, or another process tidying up
        handle, temporary = tempfile.mkstemp(".kernel", dir=path.parent)
        with open(handle, "wb") as file:
            file.write(hashlib.sha256(path.name.encode() + content).digest() + content)
        os.replace(temporary, path)
        files = [(file.stat(), file) for file in path.parent.glob("*.kernel")]
        total = 0
        for status, old in sorted(files, key=lambda pair: -pair[0].st_mtime):
            total += status.st_size
            if total > CACHE_BYTES:
                old.unlink()
