"""Tells which examples a model can learn from, without changing it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_idp.mechanism import hardware
from tf_idp.training.examples import Example
from tf_idp.training.gradients.paths import PerRecord
from tf_idp.training.heads import has_own_loss, is_loss
from tf_idp.training.layers import all_layers


class Limits(NamedTuple):
    """What a model takes for granted. An example beyond these has to be tried on it.

    Attributes:
        magnitude: The largest number that is finite in every layer's type.
        classes: The fewest classes among the losses that take class ids; `None` without any.
        is_binary: Whether its one loss is the binary cross-entropy.
    """

    magnitude: float
    classes: int | None
    is_binary: bool

    @classmethod
    def of(cls, model: keras.Model, traced: Any) -> "Limits":
        """`traced` is the concrete function of one record's loss."""
        is_half = any(layer.compute_dtype == "float16" for layer in all_layers(model))
        widths = [
            op.inputs[0].shape[-1] or 1  # If it is unknown, all ids but 0 are tried.
            for op in traced.graph.get_operations()
            if op.type == "SparseSoftmaxCrossEntropyWithLogits"
        ]
        is_binary = is_loss(
            model.loss, keras.losses.BinaryCrossentropy, keras.losses.binary_crossentropy
        )
        magnitude = float((tf.float16 if is_half else tf.float32).max)
        return cls(magnitude, min(widths, default=None), is_binary and not has_own_loss(model))


class Fitness:
    """Runs examples of `spec` through a model as the step does, `size` at a time."""

    def __init__(
        self, path: PerRecord, spec: Example, limits: Limits, size: int, *, xla: bool
    ) -> None:
        self.limits, self._path, self._spec, self._size, self._xla = limits, path, spec, size, xla

    def unfit(self, examples: Example, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """Some of `rows` whose loss or gradient is not finite, or none if there are none.

        If the model rejects a physical batch outright, these are all of its rows.
        """
        for start in range(0, len(rows), self._size):
            part = np.resize(rows[start : start + self._size], self._size)
            try:
                is_finite = self._is_finite(rows_of(examples, part)).numpy()
            except tf.errors.InvalidArgumentError:  # Its message may quote private values.
                return np.unique(part)
            if not is_finite.all():
                return np.unique(part[~is_finite])
        return rows[:0]

    @functools.cached_property
    def _is_finite(self) -> Callable[[Example], tf.Tensor]:
        @tf.function(jit_compile=self._xla, autograph=False)
        def is_finite(examples: Example) -> tf.Tensor:
            seeds = tf.reshape(tf.range(2 * self._size), [-1, 2])
            with hardware.compiled_with(xla=self._xla):
                outcome, parts = self._path.parts(examples, seeds)
                squares = [each.squared_norms() for each in self._path.assembled(parts)]
            return tf.reduce_all([tf.math.is_finite(v) for v in (outcome.loss, *squares)], axis=0)

        return is_finite.get_concrete_function(
            tf.nest.map_structure(
                lambda s: tf.TensorSpec([self._size, *s.shape], s.dtype), self._spec
            )
        )


def rows_of(examples: Example, rows: NDArray[np.intp]) -> Example:
    return tf.nest.map_structure(lambda each: tf.gather(each, rows), examples)
