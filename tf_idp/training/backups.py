"""Makes `BackupAndRestore` safe against a kill.

The callback writes the weights, which `saving` makes atomic, and then the epoch, to a second file
and in place. A kill can leave that file empty or behind the weights, and it knows nothing of steps
that were lost. So `fit` restores the weights early and takes the epoch from the ledger.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import keras

from tf_idp.storage.checkpoints import DamagedCheckpointError

_WEIGHTS, _METADATA = "latest.weights.h5", "training_metadata.json"


def restore(model: keras.Model, callbacks: Sequence[keras.callbacks.Callback]) -> int | None:
    """Loads the backup, and returns the epochs that it knows to be over; `None` without one."""
    epoch = None
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.BackupAndRestore):
            continue
        folder = Path(callback.backup_dir)
        if (folder / _WEIGHTS).is_file():
            try:
                model.load_weights(folder / _WEIGHTS)
            except DamagedCheckpointError:
                if not (folder / f"{_WEIGHTS}.bkp").is_file():
                    raise
                continue  # The callback turns to its second copy.
            epoch = max(epoch or 0, _epoch_in(folder / _METADATA))
        # The callback would override the epoch with it, also in every later fit of this model.
        (folder / _METADATA).unlink(missing_ok=True)
    return epoch


def _epoch_in(path: Path) -> int:
    try:
        return int(json.loads(path.read_bytes())["epoch"])
    except (OSError, ValueError, KeyError, TypeError):
        return 0
