"""Clips each record's gradient over all weights together, and sums them."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf


class RecordGradients(Protocol):
    """The gradients of one weight for each record of a physical batch, in any representation."""

    def squared_norms(self) -> tf.Tensor:
        """An upper bound for each record; not finite if the record's gradient is not."""

    def weighted_sum(self, factors: tf.Tensor) -> tf.Tensor:
        """Σ factor × gradient. A record with factor 0 adds nothing, even if it is not finite."""


@dataclasses.dataclass(frozen=True)
class Explicit:
    """Gradients written out in full, with records along the first axis."""

    gradients: tf.Tensor

    def squared_norms(self) -> tf.Tensor:
        return tf.reduce_sum(tf.square(self._rows()), axis=1)

    def weighted_sum(self, factors: tf.Tensor) -> tf.Tensor:
        rows = selected(self._rows(), factors)
        total = tf.matmul(tf.cast(factors, rows.dtype)[None], rows)
        return tf.reshape(total, self.gradients.shape[1:])

    def _rows(self) -> tf.Tensor:
        return tf.reshape(widened(self.gradients), [tf.shape(self.gradients)[0], -1])


def clipped_sum(
    gradients: Sequence[RecordGradients], clip_norms: tf.Tensor, weights: tf.Tensor
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Returns Σ weight × clipped gradient, and which records' gradients were finite.

    Clip norms and weights are float64. A record that is not finite adds zero.
    """
    norms = tf.sqrt(tf.add_n([tf.cast(each.squared_norms(), tf.float64) for each in gradients]))
    finite = tf.math.is_finite(norms)
    shrink = tf.where(norms > clip_norms, clip_norms / norms, tf.ones_like(norms))
    factors = tf.where(finite & (clip_norms > 0), weights * shrink, tf.zeros_like(norms))
    return [each.weighted_sum(factors) for each in gradients], finite


def widened(values: tf.Tensor) -> tf.Tensor:
    """`values` in at least float32."""
    return tf.cast(values, wide_dtype(values.dtype))


def wide_dtype(dtype: tf.DType) -> tf.DType:
    return tf.float64 if dtype == tf.float64 else tf.float32


def selected(values: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """Zeroes the records whose factor is 0. Multiplying would not do: 0 × NaN is NaN."""
    keep = tf.reshape(factors > 0, [-1] + [1] * (values.shape.rank - 1))
    return tf.where(keep, values, tf.zeros([], values.dtype))
