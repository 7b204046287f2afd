"""Reads the ledger that a Keras checkpoint keeps, without Keras."""

import glob
import os
import zipfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tf_idp.privacy.account import Account

LEDGER_KEY = "tf_idp_ledger"


def encoded(account: Account) -> Any:
    return np.frombuffer(account.to_json().encode(), np.uint8)


def decoded(stored: Any) -> Account | None:
    return Account.from_json(np.asarray(stored, np.uint8).tobytes())


def accounts_in(path: Any) -> list[Account]:
    """The spending in a local checkpoint, nested models' included, read without an optimizer."""
    if not isinstance(path, str | os.PathLike):
        return []
    path = Path(path)
    try:
        if path.name.endswith(".weights.json"):
            shards = glob.escape(path.name.removesuffix(".weights.json")) + "_*.weights.h5"
            return [account for shard in path.parent.glob(shards) for account in _accounts(shard)]
        if path.suffix == ".h5":
            return _accounts(path)
        with zipfile.ZipFile(path) as archive, archive.open("model.weights.h5") as weights:
            return _accounts(weights)
    except (OSError, KeyError, zipfile.BadZipFile):
        return []  # Keras has just read it, so it is of another kind.


def _accounts(file: Any) -> list[Account]:
    with h5py.File(file, "r") as weights:
        keys: list[str] = []
        weights.visit(keys.append)
        found = [decoded(weights[key]) for key in keys if key.endswith(f"/{LEDGER_KEY}")]
    return [account for account in found if account is not None]
