"""Writes a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

_ABANDONED_AFTER = 24 * 3600  # Seconds.


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path, suffix: str = "") -> Iterator[Path]:
    """Yields a hidden path, ending in `suffix`, whose file then takes the place of `path`.

    A link keeps pointing at the file, and the file keeps its permissions.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{secrets.token_hex(8)}{suffix}")
    try:
        draft.touch()
        with contextlib.suppress(FileNotFoundError):
            draft.chmod(path.stat().st_mode | 0o600)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
        _flush_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def remove_old_drafts(folder: Path, suffix: str) -> None:
    """Removes what killed writers have left."""
    for draft in folder.glob(f".draft-{'[0-9a-f]' * 16}{suffix}"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                draft.unlink()


def _flush_folder(folder: Path) -> None:
    """Makes a rename outlast a power cut. Windows and some network file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
