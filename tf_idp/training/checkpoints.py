"""Where a Keras checkpoint keeps the ledger."""

import os
import zipfile
from typing import Any

import h5py
import numpy as np

from tf_idp.privacy.account import Account

LEDGER_KEY = "tf_idp_ledger"
_PLACE = f"optimizer/vars/{LEDGER_KEY}"


def encoded(account: Account) -> Any:
    return np.frombuffer(account.to_json().encode(), np.uint8)


def decoded(stored: Any) -> Account | None:
    return Account.from_json(np.asarray(stored, np.uint8).tobytes())


def account_in(path: Any) -> Account | None:
    """The spending in a local `.keras` or `.weights.h5` file, read without an optimizer."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path).endswith((".keras", ".h5")):
        return None
    try:
        if h5py.is_hdf5(path):
            return _account_in_weights(path)
        with zipfile.ZipFile(path) as archive, archive.open("model.weights.h5") as weights:
            return _account_in_weights(weights)
    except (OSError, KeyError, zipfile.BadZipFile):
        return None  # Keras has just read it, so it is of another kind.


def _account_in_weights(file: Any) -> Account | None:
    with h5py.File(file, "r") as weights:
        return decoded(weights[_PLACE]) if _PLACE in weights else None
