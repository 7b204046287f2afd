"""Wraps Keras's saving and loading, so that weights and their ledger travel together.

An optimizer saves the ledger with its own state. These wrappers cover the cases in which there is
no private optimizer to do so, write the checkpoints of private models atomically, and refuse an
unfit checkpoint before it has changed the model. Other models are saved and loaded as before.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from tf_idp.privacy.account import Account
from tf_idp.privacy.errors import PrivacyError
from tf_idp.storage import checkpoints
from tf_idp.storage.files import remove_old_drafts, replacing
from tf_idp.training import lineage

_Function = Callable[..., Any]
_SUFFIXES = (".weights.h5", ".keras", ".h5", ".hdf5")


def install() -> None:
    keras.Model.save = _saving(keras.Model.save)
    keras.Model.save_weights = _saving(keras.Model.save_weights)
    keras.Model.load_weights = _loading_weights(keras.Model.load_weights)
    wrappers = {
        "save_model": _saving,
        "save_weights": _saving,
        "load_weights": _loading_weights,
        "load_model": _loading_model,
    }
    # Keras offers each function in several public modules, those of `tf.keras` among them.
    names = [n for n in list(sys.modules) if n.startswith("keras.") and ".src" not in n]
    for name, wrap in wrappers.items():
        original = getattr(keras.saving, name)
        wrapped = wrap(original)
        for module in map(sys.modules.get, names):
            if getattr(module, "__dict__", {}).get(name) is original:
                setattr(module, name, wrapped)


def _saving(original: _Function) -> _Function:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def save(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        model, path = call.args[0], call.arguments["filepath"]
        accounts = lineage.accounts_of(model) if isinstance(model, keras.Layer) else []
        suffix = _suffix_of_single_file(call.arguments)
        if not accounts or suffix is None:
            return original(*args, **kwargs)
        with replacing(Path(path), suffix) as draft:
            remove_old_drafts(draft.parent, suffix)
            call.arguments.update(filepath=str(draft), overwrite=True)
            original(*call.args, **call.kwargs)
            checkpoints.add(draft, [each for each in accounts if each.has_spent])
        return None

    return save


def _suffix_of_single_file(options: dict[str, Any]) -> str | None:
    """`None` for remote paths, shards, folders, and where Keras must ask before overwriting."""
    path = options["filepath"]
    if not isinstance(path, str | os.PathLike) or "://" in str(path) or Path(path).is_dir():
        return None
    if options.get("max_shard_size") is not None or options.get("zipped") is False:
        return None
    if not options.get("overwrite", True) and Path(path).exists():
        return None
    return next((suffix for suffix in _SUFFIXES if str(path).endswith(suffix)), None)


def _loading_weights(original: _Function) -> _Function:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        model, path = call.args[0], call.arguments["filepath"]
        account = _account_of(model)
        if account is None:
            try:
                return original(*args, **kwargs)
            finally:  # A failed load may have set some of the weights.
                _mark(model, path)
        stored = checkpoints.read(path)
        if stored is None:
            return original(*args, **kwargs)
        if stored.own and stored.own.run.steps and stored.own.plan != account.plan:
            raise PrivacyError(
                f"{path} was saved under another plan than this optimizer's, and was not loaded. "
                "To resume that run, compile with its plan: keep plan.to_json(), or take it from "
                "ledger.plans(). To start a new run from its weights, call load_weights before "
                "compile; their spending is inherited."
            )
        for each in stored.accounts:
            account.restore(each)
            lineage.mark_loaded(model, account)
        model.optimizer._workshop.has_read_ledger = True
        try:
            return original(*args, **kwargs)
        finally:
            model.optimizer._workshop.has_read_ledger = False

    return load_weights


def _loading_model(original: _Function) -> _Function:
    @functools.wraps(original)
    def load_model(filepath: Any, *args: Any, **kwargs: Any) -> Any:
        model = original(filepath, *args, **kwargs)
        account = _account_of(model)
        if account is None or not account.has_spent:
            _mark(model, filepath)
        return model

    return load_model


def _mark(model: Any, path: Any) -> None:
    try:
        accounts = checkpoints.accounts_in(path) if isinstance(model, keras.Layer) else []
    except checkpoints.DamagedCheckpointError:
        return  # Keras has said so, or it is a kind of file that we do not write.
    own = _account_of(model)
    for stored in accounts:
        if own is not None:
            own.restore(stored)
        lineage.mark_loaded(model, own or stored)


def _account_of(model: Any) -> Account | None:
    return getattr(getattr(model, "optimizer", None), "_account", None)
