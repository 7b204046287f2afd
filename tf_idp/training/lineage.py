"""Remembers what live models have spent, whichever optimizer they are compiled with next.

Spending follows the weights: a model built around the layers of a trained one inherits it.
"""

import weakref

import keras

from tf_idp.privacy.account import Account
from tf_idp.training.layers import all_layers

_ACCOUNTS: weakref.WeakKeyDictionary[keras.Layer, Account] = weakref.WeakKeyDictionary()


def enter(model: keras.Model, account: Account) -> None:
    """Makes `account` the model's, with all that the model and its layers have spent."""
    earlier = [_ACCOUNTS[layer] for layer in all_layers(model) if layer in _ACCOUNTS]
    others = [each for each in dict.fromkeys(earlier) if each is not account]
    is_one_line = sum(each.charged_steps > 0 for each in others) <= 1
    for each in others:
        account.inherit(each, join=is_one_line)
    _ACCOUNTS[model] = account


def mark_trained(model: keras.Model, account: Account) -> None:
    for layer in all_layers(model):
        if layer.trainable_weights:
            _ACCOUNTS[layer] = account


def mark_loaded(model: keras.Model, account: Account) -> None:
    """Frozen layers too, since a file does not say which were trained before they were frozen."""
    enter(model, account)
    for layer in all_layers(model):
        if layer.weights:
            _ACCOUNTS[layer] = account


def has_spent(model: keras.Model) -> bool:
    return model in _ACCOUNTS and _ACCOUNTS[model].charged_steps > 0
