"""Numbered version folders that appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path


def publish_next_version(root: Path, write: Callable[[Path], None]) -> Path:
    """Has `write` fill a hidden folder, then renames that to the next free number under `root`."""
    if root.exists() and not root.is_dir():
        raise ValueError(f"{root} is a file. Pass a folder, under which versions are numbered.")
    root.mkdir(parents=True, exist_ok=True)
    draft = root / f".draft-{secrets.token_hex(8)}"
    try:
        draft.mkdir()
        write(draft)
        _flush(draft)
        return _rename_to_next(draft, root)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _rename_to_next(draft: Path, root: Path) -> Path:
    while True:
        names = [each.name for each in root.iterdir()]
        numbers = [int(name) for name in names if name.isascii() and name.isdigit()]
        version = root / str(max(numbers, default=0) + 1)
        try:
            return draft.rename(version)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):  # Else another export won.
                raise


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
