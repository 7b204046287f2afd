"""Remembers what live models have spent, whichever optimizer they are compiled with next.

Spending follows the weights: a model built around the layers of a trained one inherits it.
"""

import warnings
import weakref

import keras

from tf_idp.privacy.account import Account
from tf_idp.privacy.errors import PrivacyWarning
from tf_idp.training.layers import all_layers

_ACCOUNTS: weakref.WeakKeyDictionary[keras.Layer, Account] = weakref.WeakKeyDictionary()
_RELEASES: weakref.WeakKeyDictionary[keras.Layer, str] = weakref.WeakKeyDictionary()


def accounts_of(model: keras.Layer) -> list[Account]:
    """Those of the model and its layers, once each."""
    return list(dict.fromkeys(_ACCOUNTS[each] for each in all_layers(model) if each in _ACCOUNTS))


def enter(model: keras.Layer, account: Account) -> None:
    """Makes `account` the model's, with all that the model and its layers have spent."""
    others = [each for each in accounts_of(model) if each is not account]
    is_one_line = sum(each.has_spent for each in others) <= 1
    for each in others:
        account.inherit(each, join=is_one_line)
    _ACCOUNTS[model] = account


def mark_trained(model: keras.Layer, account: Account, *, frozen_too: bool = False) -> None:
    for layer in all_layers(model):
        if any(frozen_too or weight.trainable for weight in layer.weights):
            _ACCOUNTS[layer] = account


def mark_loaded(model: keras.Layer, account: Account) -> None:
    """Frozen layers too, since a file does not say which were trained before they were frozen."""
    enter(model, account)
    mark_trained(model, account, frozen_too=True)


def has_spent(model: keras.Model) -> bool:
    return model in _ACCOUNTS and _ACCOUNTS[model].charged_steps > 0


def mark_released(layer: keras.Layer, event_id: str) -> None:
    """Notes that a layer holds noisy statistics, which were charged as that event."""
    _RELEASES[layer] = event_id


def warn_of_uncovered(layers: list[keras.Layer], account: Account) -> None:
    """It is no refusal, since the statistics may be those of other people."""
    for layer in dict.fromkeys(each for root in layers for each in all_layers(root)):
        if layer in _RELEASES and not account.covers(_RELEASES[layer]):
            warnings.warn(
                f"The statistics of {layer.name!r} were charged to a ledger that this training "
                "does not use, so the model's statement leaves them out. If they are of the same "
                "data, pass that ledger to tune, or to calibrate as after= and to the optimizer as "
                "ledger=.",
                PrivacyWarning,
                stacklevel=4,
            )
