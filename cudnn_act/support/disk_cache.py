"""The kernel cache on disk. It is disposable: whatever goes wrong here only costs a compile.

An image is stored under the hash of its contents, and an index file named after the hash of its
key points to it. So a damaged image is noticed, and a path never changes its meaning, which
matters because CuPy remembers modules by path.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

#: Past this many files, the older half is removed.
MAX_FILES = 8192

_ENTRY = re.compile(r"[0-9a-f]{64}\.(index|image)")


def location() -> Path:
    if chosen := os.environ.get("CUDNN_ACT_CACHE_DIR"):
        return Path(chosen).absolute() / "kernels"
    import platformdirs  # only here, so that a checkout runs where nothing can be installed

    return platformdirs.user_cache_path("cudnn_act", appauthor=False).absolute() / "kernels"


def _folder() -> Path:
    """Its files get executed, so nobody else may be able to put any there.

    Windows has no such mode bits. There the default folder is private by inheritance.
    """
    folder = location()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        raise PermissionError(f"{folder} is not private to this user")
    return folder


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def find(key: str) -> Path | None:
    """The intact image that was stored for ``key``, if there is one."""
    with contextlib.suppress(OSError, ValueError):
        folder = _folder()
        name = (folder / f"{_digest(key.encode())}.index").read_text("ascii")
        if _ENTRY.fullmatch(name) and name == f"{_digest((folder / name).read_bytes())}.image":
            return folder / name
    return None


def store(key: str, image: bytes) -> Path | None:
    """Keep ``image`` and give its path; None if the folder is unsafe, read-only or full."""
    with contextlib.suppress(OSError):
        folder = _folder()
        _trim(folder)
        path = folder / f"{_digest(image)}.image"
        _write(path, image)
        _write(folder / f"{_digest(key.encode())}.index", path.name.encode())
        return path
    return None


def _write(path: Path, data: bytes) -> None:
    """An intact file is never replaced, because on Windows nobody could open it meanwhile."""
    with contextlib.suppress(FileNotFoundError):
        if path.read_bytes() == data:
            return
        path.unlink()
    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        os.rename(temporary, path)  # which on Windows fails if another process has been faster
    except BaseException:
        os.unlink(temporary)
        raise


def _trim(folder: Path) -> None:
    entries = [entry for entry in os.scandir(folder) if _ENTRY.fullmatch(entry.name)]
    if len(entries) > MAX_FILES:
        # Another process may be at it too, or on Windows have a file open.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            for entry in sorted(entries, key=lambda e: e.stat().st_mtime)[: len(entries) // 2]:
                os.unlink(entry)
