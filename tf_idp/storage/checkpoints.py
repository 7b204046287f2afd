"""Reads and adds the ledger that a Keras checkpoint keeps, without Keras."""

import glob
import io
import os
import struct
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np

from tf_idp.privacy.account import Account

LEDGER_KEY = "tf_idp_ledger"
_OWN_KEY = f"optimizer/vars/{LEDGER_KEY}"
_WEIGHTS = "model.weights.h5"


class DamagedCheckpointError(ValueError, OSError):
    """It is an `OSError` too, since `BackupAndRestore` turns to its second copy on those."""


class Stored(NamedTuple):
    """The accounts in a checkpoint: that of the model's own optimizer, and all of them."""

    own: Account | None
    accounts: list[Account]


def encoded(account: Account) -> Any:
    return np.frombuffer(account.to_json().encode(), np.uint8)


def decoded(stored: Any) -> Account | None:
    return Account.from_json(np.asarray(stored, np.uint8).tobytes())


def accounts_in(path: Any) -> list[Account]:
    """The spending in a local checkpoint: the model's own first, then that of models inside it."""
    stored = read(path)
    return stored.accounts if stored else []


def read(path: Any) -> Stored | None:
    """`None` for what is no local checkpoint. Raises `DamagedCheckpointError` for a cut-off one."""
    if not isinstance(path, str | os.PathLike) or not Path(path).exists():
        return None
    path = Path(path)
    try:
        if path.name.endswith(".weights.json"):
            shards = glob.escape(path.name.removesuffix(".weights.json")) + "_*.weights.h5"
            texts = {k: v for shard in path.parent.glob(shards) for k, v in _in_h5(shard).items()}
        elif (path / _WEIGHTS).is_file():
            texts = _in_h5(path / _WEIGHTS)
        elif path.is_file() and path.suffix in (".h5", ".hdf5", ".keras"):
            texts = _in_file(path)
        else:
            return None
    except PermissionError:
        raise
    except (OSError, KeyError, RuntimeError, EOFError, struct.error, zipfile.BadZipFile) as error:
        raise DamagedCheckpointError(
            f"{path} is cut off or damaged, and was left as it is. Use an earlier checkpoint. "
            f"({error})"
        ) from error
    found = {key: Account.from_json(texts[key]) for key in sorted(texts, key=_OWN_KEY.__ne__)}
    return Stored(found.get(_OWN_KEY), [each for each in found.values() if each is not None])


def add(path: Path, accounts: Iterable[Account]) -> None:
    """Adds accounts to a checkpoint, unless its optimizer keeps them. Keras overlooks them."""
    if _OWN_KEY in _in_file(path):
        return
    for number, account in enumerate(accounts):
        key = f"tf_idp_{number}/{LEDGER_KEY}"
        if path.suffix == ".keras":
            with zipfile.ZipFile(path, "a") as archive:
                archive.writestr(key, account.to_json())
        else:
            with h5py.File(path, "a") as file:
                file[key] = encoded(account)


def _in_file(path: Path) -> dict[str, bytes]:
    return _in_zip(path) if path.suffix == ".keras" else _in_h5(path)


def _in_h5(file: Any) -> dict[str, bytes]:
    with h5py.File(file, "r") as weights:
        keys: list[str] = []
        weights.visit(keys.append)
        return {
            key: np.asarray(weights[key], np.uint8).tobytes()
            for key in keys
            if key.endswith(f"/{LEDGER_KEY}")
        }


def _in_zip(path: Path) -> dict[str, bytes]:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        added = {n: archive.read(n) for n in archive.namelist() if n.endswith(f"/{LEDGER_KEY}")}
        info = archive.getinfo(_WEIGHTS)
        with archive.open(info) as member:
            is_plain = info.compress_type == zipfile.ZIP_STORED
            return _in_h5(_Member(file, info) if is_plain else member) | added


class _Member(io.RawIOBase):
    """An uncompressed member of a zip file. `zipfile` reads one from its start on every seek."""

    def __init__(self, file: BinaryIO, info: zipfile.ZipInfo) -> None:
        file.seek(info.header_offset + 26)
        self._start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        self._file, self._size, self._position = file, info.file_size, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        content = self._file.read(max(0, min(len(buffer), self._size - self._position)))
        memoryview(buffer)[: len(content)] = content
        self._position += len(content)
        return len(content)
