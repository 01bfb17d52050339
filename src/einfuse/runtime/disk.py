"""A bounded store of compiled code on disk. Anything that goes wrong with it is a miss."""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from einfuse.runtime.jit import LLVM_VERSION

MAX_BYTES = 256 << 20
SHARDS = 16
"""Each is trimmed on its own, so that a write never lists the whole cache."""


def folder() -> Path:
    chosen = os.environ.get("EINFUSE_CACHE_DIR")
    base = Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("einfuse")
    return base / f"kernels-{os.getuid()}"


def make_key(*parts: object) -> str:
    """A name for whatever these parts determine, with this einfuse and this LLVM."""
    return hashlib.sha256(repr((_source_digest(), LLVM_VERSION, parts)).encode()).hexdigest()


@cache
def _source_digest() -> str:
    # Not the version number, which stays the same between commits.
    package = Path(__file__).parent.parent
    sources = [path.read_bytes() for path in sorted(package.rglob("*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest()


def read(key: str) -> bytes | None:
    with suppress(OSError):
        path = _private_folder() / key[0] / key
        stored = path.read_bytes()
        checksum, data = stored[:32], stored[32:]
        if checksum == _checksum(key, data):
            with suppress(OSError):
                os.utime(path)
            return data
    return None


def write(key: str, data: bytes) -> None:
    with suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        shard = _private_folder() / key[0]
        shard.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=shard, delete=False) as file:
            file.write(_checksum(key, data) + data)
        Path(file.name).replace(shard / key)
        _trim(shard)


def usage() -> tuple[int, int]:
    """How many files there are, and their bytes."""
    sizes = []
    for path in _files():
        with suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
    return len(sizes), sum(sizes)


def clear() -> None:
    for path in _files():
        path.unlink(missing_ok=True)


def _files() -> list[Path]:
    return list(_private_folder().glob("[0-9a-f]/*")) if folder().exists() else []


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _private_folder() -> Path:
    """The cache holds code that we will run, so nobody else may be able to write to it."""
    path = folder()
    status = path.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"others can write to {path}, so it is not used as a cache")
    return path


def _trim(shard: Path) -> None:
    """Delete the entries used longest ago, and any that a killed writer left."""
    entries = [(entry.stat(), entry.path) for entry in os.scandir(shard)]
    room = MAX_BYTES // SHARDS
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        room -= max(status.st_size, status.st_blksize)
        if room < 0:
            Path(path).unlink()
