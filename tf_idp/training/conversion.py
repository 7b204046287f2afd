"""`replace_batch_normalization`: a copy of a model in which no layer uses a batch's statistics.

Claim: the copy holds nothing about private records that its ledger does not cover, if the original
did not.

Argument: it is made from the original's configs and weights alone. Each of its layers is entered
under the account of the layer that it stands for, so compiling it inherits what compiling the
original again would. Layers keep their configs, so those set by `adapt()` are still recognised.
Nothing rests on the conversion itself being complete: `fit` checks the copy like any other model.
"""

import math
import warnings
from typing import Literal

import keras
import numpy as np

from tf_idp.privacy import arguments
from tf_idp.privacy.budgets import listed
from tf_idp.training import lineage
from tf_idp.training.copying import Pair, copy_model
from tf_idp.training.fixed_statistics import FixedBatchNormalization, uses_batch_statistics
from tf_idp.training.layers import all_layers

_METHODS = ("auto", "freeze", "group")
# Normalized, one number becomes 0 and two become ±1, whatever they were.
_FEWEST_NUMBERS = 3
_NUMBERS_IN_A_GROUP = 16
_BATCH_ONLY = ("momentum", "moving_", "renorm", "synchronized")


def replace_batch_normalization(
    model: keras.Model,
    *,
    method: Literal["auto", "freeze", "group"] = "auto",
    train_scale_and_offset: bool = False,
    groups: int = 32,
) -> keras.Model:
    """Returns a copy of `model` without trainable `BatchNormalization`, for you to compile.

    Stored statistics are published with the model and get no protection. Like pretrained weights,
    they must come from public data. Layers that are frozen already stay as they are. The copy
    inherits any privacy that `model` has spent, and `model` is left unchanged.

    Args:
        model: A built model. A KerasHub model with such layers comes back as a functional one.
        method: `"freeze"` keeps the stored statistics, and so the model's predictions. `"group"`
            discards them and normalizes within each record: by `GroupNormalization` for images, by
            `LayerNormalization` for vectors and sequences. `"auto"` freezes each layer whose
            statistics have been trained, and treats the others as `"group"` does.
        train_scale_and_offset: Whether layers with frozen statistics go on training those two.
        groups: The most groups that a `GroupNormalization` gets.
    """
    _check_arguments(model, method, train_scale_and_offset)
    groups = arguments.count("groups", groups)
    mixing = [layer for layer in all_layers(model) if uses_batch_statistics(layer) and layer.built]
    if across := [layer.name for layer in mixing if layer.axis % layer.input_spec.ndim == 0]:
        raise ValueError(
            f"{listed(across)} has the batch as its axis, so its weights belong to places in the "
            "batch. Give it the axis of the features."
        )
    kept = {
        each for each in mixing if method == "freeze" or (method == "auto" and _is_trained(each))
    }
    substitutes = {
        layer: _frozen(layer, train_scale_and_offset) if layer in kept else _within(layer, groups)
        for layer in mixing
        if type(layer) is keras.layers.BatchNormalization
    }
    copy = copy_model(model, substitutes)
    converted = [(old, new) for old, new in copy.pairs if uses_batch_statistics(old)]
    _refuse_hidden([old for old, new in converted if old.built and type(new) is type(old)], kept)
    for old, new in converted:
        _carry_over(old, new, is_kept=old in kept, trains=train_scale_and_offset)
    _inherit_spending(copy.pairs)
    if getattr(model, "preprocessor", None) and not hasattr(copy.model, "preprocessor"):
        warnings.warn(
            "The copy has no preprocessor, so it takes what model.preprocessor returns. Apply that "
            "to the data, for training and for predictions.",
            stacklevel=2,
        )
    return copy.model


def _check_arguments(model: keras.Model, method: str, train_scale_and_offset: bool) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"model is a {type(model).__name__}. Pass a keras.Model.")
    if method not in _METHODS:
        raise ValueError(f"method is {method!r}. Pass one of {listed(_METHODS)}.")
    if not isinstance(train_scale_and_offset, bool | np.bool_):
        raise TypeError(f"train_scale_and_offset is {train_scale_and_offset!r}. Pass a bool.")
    if not model.built:
        raise ValueError(
            "The model has no weights yet. Start it with a keras.Input, or call it once on "
            "made-up data."
        )


def _is_trained(layer: keras.Layer) -> bool:
    starts = (
        (layer.moving_mean, layer.moving_mean_initializer),
        (layer.moving_variance, layer.moving_variance_initializer),
    )
    return not all(np.array_equal(v.numpy(), start(v.shape, v.dtype)) for v, start in starts)


def _frozen(layer: keras.Layer, trains: bool) -> keras.Layer:
    kind = FixedBatchNormalization if trains else keras.layers.BatchNormalization
    return kind.from_config(layer.get_config())


def _within(layer: keras.Layer, most_groups: int) -> keras.Layer:
    """A layer that normalizes by the statistics of one record."""
    shape = layer.get_build_config()["input_shape"]
    axis, channels = layer.axis % len(shape), shape[layer.axis]
    config = {k: v for k, v in layer.get_config().items() if not k.startswith(_BATCH_ONLY)}
    # A sequence's steps stay apart, or padding would count and causal models would see ahead.
    is_image = len(shape) > 3
    numbers = math.prod(size or 1 for size in shape[1:]) if is_image else channels
    if numbers < _FEWEST_NUMBERS and not (is_image and None in shape[1:]):
        return FixedBatchNormalization.from_config(config)  # Only scales and shifts.
    if not is_image:
        return keras.layers.LayerNormalization.from_config(config)
    limit = max(1, min(most_groups, channels, numbers // _NUMBERS_IN_A_GROUP))
    count = max(each for each in range(1, limit + 1) if channels % each == 0)
    return keras.layers.GroupNormalization.from_config(config | {"groups": count, "axis": axis})


def _refuse_hidden(unexchanged: list[keras.Layer], kept: set[keras.Layer]) -> None:
    if names := [layer.name for layer in unexchanged if layer not in kept]:
        raise ValueError(
            f"A custom layer or subclassed model holds {listed(names)}, where only freezing is "
            "possible. Have that class make GroupNormalization or LayerNormalization instead. Or "
            "pass method='freeze': with untrained statistics, that means no normalization."
        )


def _carry_over(old: keras.Layer, new: keras.Layer, *, is_kept: bool, trains: bool) -> None:
    if type(new) is type(old):
        new.trainable = False
    sources = {weight.name: weight for weight in old.weights}
    for weight in new.weights:
        is_affine = weight.name in ("gamma", "beta")
        if is_kept or is_affine:
            weight.assign(sources[weight.name])
        if is_affine:  # A frozen layer's weights train if their own flags say so.
            weight.trainable = sources[weight.name].trainable and (trains or not is_kept)


def _inherit_spending(pairs: list[Pair]) -> None:
    for old, new in pairs:
        if lineage.has_spent(old):
            lineage._ACCOUNTS[new] = lineage._ACCOUNTS[old]
