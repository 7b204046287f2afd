"""Trains a regression in the unit of its labels, such as dollars, whatever that is.

A clipped step has the same length at any scale, so a plan's few steps cannot reach large labels.
The first step therefore measures their size in place of a gradient (`Corrector.measure`). Every
step then sees the labels and the last layer divided by that unit. Between steps the layer is whole
again, so callbacks, validation and checkpoints get the model that the user expects.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_idp.training import heads
from tf_idp.training.examples import Example, unpack
from tf_idp.training.synthetic import synthetic

_LEAST_STEPS = 10  # A shorter plan cannot spare one.


def unit_variable(model: keras.Model, optimizer: Any) -> Any:
    """The optimizer's variable for the unit in force, or `None` if this model can have none."""
    loss = model.loss
    while isinstance(loss, list | tuple | dict) and len(loss) == 1:
        loss = keras.tree.flatten(loss)[0]
    is_squared = heads.is_loss(loss, keras.losses.MeanSquaredError, keras.losses.mean_squared_error)
    if not is_squared or heads.has_own_loss(model) or optimizer.plan.steps < _LEAST_STEPS:
        return None
    if optimizer.use_ema:  # Keras would keep its moving average in the wrong unit.
        return None
    return optimizer._workshop.unit


def scaled_head(
    model: keras.Model, found: Sequence[heads.Head], spec: Example
) -> heads.Head | None:
    """The model's one output, if it is an amount that is in proportion to its layer's weights."""
    if unit_variable(model, model.optimizer) is None or len(found) != 1:
        return None
    (head,), rng = found, np.random.default_rng(0)
    if head.link not in ("linear", "relu") or not np.allclose(head.scale, 1, atol=0.05):
        return None  # A `Rescaling` after the layer shows that the user has chosen a unit.
    # Other weights are made up, since a branch that starts at zero would not show.
    own = id(head.layer.kernel), id(head.layer.bias)
    values = [
        (each, tf.constant(rng.uniform(0, 0.1, each.shape) * (id(each) not in own), each.dtype))
        for each in model.trainable_weights
    ]
    x = tf.nest.map_structure(lambda each: synthetic(each, 3, rng), spec[0])
    with keras.StatelessScope(values):
        output, *others = tf.nest.flatten(heads.predict(model, unpack((x,))[0]))
    return None if others or np.any(np.abs(tf.cast(output, tf.float64)) > 0) else head


class Divider:
    """Divides a head's weights by the unit that was found, for the time of a step."""

    def __init__(self, optimizer: Any, head: heads.Head) -> None:
        self._found, in_force = optimizer._workshop.found_unit, optimizer._workshop.unit

        @tf.function(autograph=False)  # One call, which Ctrl-C cannot leave half done.
        def switch(unit: tf.Tensor) -> None:
            factor = tf.convert_to_tensor(in_force) / unit
            for each in head.layer.kernel, head.layer.bias:
                each.assign(each * tf.cast(factor, each.dtype))
            in_force.assign(unit)

        self._switch = switch

    @contextlib.contextmanager
    def divided(self) -> Iterator[None]:
        try:
            self._switch(tf.constant(self._found.numpy() or 1.0, tf.float32))
            yield
        finally:
            self._switch(tf.constant(1.0))
