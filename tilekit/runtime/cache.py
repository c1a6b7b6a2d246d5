"""A folder of bytes by key: private to the user, bounded, and shared safely by processes.

Entries appear by an atomic rename and carry a checksum, so no process ever waits for another, and
one that is killed leaves nothing that could be mistaken for an entry.
"""

import hashlib
import os
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import platformdirs

from tilekit.errors import UsageError

_SUFFIX = ".entry"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def key_of(*parts: object) -> str:
    """A key for values that their `repr` describes in full."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def folder() -> Path:
    root = os.environ.get("TILEKIT_CACHE_DIR") or platformdirs.user_cache_dir("tilekit")
    return Path(root, "kernels").expanduser()


def read(key: str) -> bytes | None:
    """What was written under `key`, unless it is missing, damaged or open to other users."""
    path = folder() / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            _require_private(os.fstat(file.fileno()))
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # Eviction goes by this time.
    return data if checksum == _checksum(key, data) else None


def write(key: str, data: bytes) -> None:
    """Keep `data` if the disk allows it, and warn if not."""
    home, limit = folder(), _limit()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_private(home.stat())
        descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", home)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, data) + data)
            with suppress(FileNotFoundError):  # Another process has evicted it.
                os.replace(draft, home / (key + _SUFFIX))
        finally:
            Path(draft).unlink(missing_ok=True)
            _evict(home, limit)
    except OSError as error:
        warnings.warn(
            f"tilekit cannot cache kernels in {home}: {error.strerror or error}. "
            "Set TILEKIT_CACHE_DIR to a folder of your own.",
            stacklevel=1,
        )


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _require_private(status: os.stat_result) -> None:
    """Entries are machine code, so whoever can write them can run code as this user."""
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError("other users can write there")


def _limit() -> float:
    text = os.environ.get("TILEKIT_CACHE_MB") or "512"
    try:
        return float(text) * 2**20
    except ValueError:
        raise UsageError(f"TILEKIT_CACHE_MB is {text!r}, but must be a number.") from None


def _evict(home: Path, limit: float) -> None:
    """Delete the entries that were used longest ago, and the drafts of killed processes too."""
    entries = []
    for path in home.glob("*" + _SUFFIX):
        with suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
