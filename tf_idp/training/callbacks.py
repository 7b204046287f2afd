"""Keeps callbacks from carrying the unprotected training logs into the model, or unseen to disk."""

import re
import warnings
import weakref
from collections.abc import Collection, Sequence

import keras

from tf_idp.privacy.account import Account
from tf_idp.privacy.errors import PrivacyError, PrivacyWarning

_WRITERS = re.compile("CSVLogger|TensorBoard|RemoteMonitor|Wandb|Mlflow|Comet|Neptune", re.I)
_WARNED: weakref.WeakKeyDictionary[Account, set[str]] = weakref.WeakKeyDictionary()


def check_callbacks(
    callbacks: Sequence[keras.callbacks.Callback], public_keys: Collection[str], account: Account
) -> None:
    """Refuses callbacks that steer by the training logs, and warns once of those that save them."""

    def is_sensitive(key: str) -> bool:
        return not key.startswith("val_") and key not in (*public_keys, "epoch", "batch")

    for callback in callbacks:
        name, monitor = type(callback).__name__, getattr(callback, "monitor", None)
        if isinstance(callback, keras.callbacks.TerminateOnNaN):
            raise PrivacyError(
                "TerminateOnNaN steers training by the unprotected training loss. Remove it: "
                "records with a non-finite loss or gradient add nothing anyway."
            )
        steers = getattr(callback, "save_best_only", True)
        if isinstance(monitor, str) and steers and is_sensitive(monitor):
            raise PrivacyError(
                f"{name}(monitor={monitor!r}) would steer training by the training logs, which are "
                f"not private. Pass public validation_data and use monitor='val_{monitor}'."
            )

    warned = _WARNED.setdefault(account, set())
    for callback in callbacks:
        name = type(callback).__name__
        in_file_name = re.findall(r"\{(\w+)", str(getattr(callback, "filepath", "")))
        writes = any(_WRITERS.search(kind.__name__) for kind in type(callback).__mro__)
        if (writes or any(map(is_sensitive, in_file_name))) and name not in warned:
            warned.add(name)
            warnings.warn(
                f"{name} writes out the training loss and metrics, which are not private. Guard "
                "what it writes like the training data.",
                PrivacyWarning,
                stacklevel=3,
            )
