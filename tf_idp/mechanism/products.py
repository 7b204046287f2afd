"""Per-record gradients held as a layer's inputs and output gradients, without writing them out.

This is the book-keeping of Bu et al., "Differentially private optimization on large model at small
cost" (2023). A record with T positions has the gradient Σ_t left_t ⊗ right_t, whose squared norm is
Σ_st (left_s · left_t)(right_s · right_t).

Claim: `gram_norms` never underestimates, however much the positions cancel.

Argument: a dot product of length n is off by at most n u times the product of the two norms, u
being the unit roundoff. With S = Σ_t |left_t| |right_t|, the double sum is thus off by at most
(D + P + 2T + 8) u S², to first order, and twice that is added. The same term keeps factor × S
below C / √u, so the rounding of the weighted sum, about u × factor × S, stays far below C as well.

For unrelated positions S² is T times the squared norm, so on long sequences that term would clip
too much. The matrices are then made in float64, and only what the weighted sum needs is kept of it.
"""

import dataclasses

import numpy as np
import tensorflow as tf

from tf_idp.mechanism.clipping import Cleaner, Explicit, RecordGradients, scaled, squared_rows
from tf_idp.mechanism.hardware import on_gpu

_MOST_EXCESS = 0.02  # Of a squared norm, for unrelated positions.
_SLACK_FOR_SUM = 2.0**-18


@dataclasses.dataclass(frozen=True)
class Outer:
    """Gradients Σ_t left_t ⊗ right_t, from tensors of shape [records, T, D] and [records, T, P]."""

    left: tf.Tensor
    right: tf.Tensor

    def squared_norms(self) -> tf.Tensor:
        return gram_norms(self.left, self.right)

    def weighted_sum(self, factors: tf.Tensor, clean: Cleaner) -> tf.Tensor:
        narrow = 0 if self.left.shape[2] < self.right.shape[2] else 1
        sides = [clean(self.left), clean(self.right)]
        sides[narrow] = scaled(sides[narrow], factors)
        left, right = (tf.reshape(side, [-1, side.shape[2]]) for side in sides)
        return tf.matmul(left, right, transpose_a=True)

    def pooled(self, shares: tf.Tensor) -> RecordGradients:
        sides = self.left, scaled(self.right, shares)
        return outer(*(tf.reshape(side, [shares.shape[0], -1, side.shape[2]]) for side in sides))


def prefers_gram(positions: int, numbers: int) -> bool:
    """Whether two T × T matrices are cheaper than a gradient of so many numbers.

    They are smaller from 2 T² numbers on, but need a second product for the sum.
    """
    return positions == 1 or 4 * positions**2 < numbers


def outer(left: tf.Tensor, right: tf.Tensor) -> RecordGradients:
    """The cheaper representation of Σ_t left_t ⊗ right_t."""
    if prefers_gram(left.shape[1], left.shape[2] * right.shape[2]):
        return Outer(left, right)
    return Explicit(tf.matmul(left, right, transpose_a=True))


def gram_norms(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """An upper bound on each record's squared norm, in float64."""
    positions, precision = left.shape[1], np.finfo(left.dtype.as_numpy_dtype)

    def lengths(squares: tf.Tensor, width: int) -> tf.Tensor:
        # A square that underflows may still meet a huge partner.
        return tf.sqrt(tf.cast(squares, tf.float64) + width * float(precision.tiny / precision.eps))

    def reach(left_squares: tf.Tensor, right_squares: tf.Tensor) -> tf.Tensor:
        each = lengths(left_squares, left.shape[2]) * lengths(right_squares, right.shape[2])
        return tf.square(tf.reduce_sum(each, axis=1))

    if positions == 1:
        return reach(*(squared_rows(tf.squeeze(side, 1))[:, None] for side in (left, right)))
    roundings = left.shape[2] + right.shape[2] + 2 * positions + 8
    slack, sides = roundings * float(precision.eps), [left, right]
    if left.dtype == tf.float32 and _may_use_tensor_float_32():
        slack += 2.0**-8  # Four factors, each cut to 10 bits.
    elif slack * positions > _MOST_EXCESS:
        slack = roundings * float(np.finfo(np.float64).eps) + _SLACK_FOR_SUM
        sides = [tf.cast(side, tf.float64) for side in sides]
    grams = [tf.matmul(side, side, transpose_b=True) for side in sides]
    estimate = tf.reduce_sum(tf.reduce_sum(grams[0] * grams[1], axis=2), axis=1)
    # What overflows in the type of the sum is not finite, so that no factor is too small for it.
    squares = (tf.cast(tf.linalg.diag_part(gram), left.dtype) for gram in grams)
    return tf.abs(tf.cast(estimate, tf.float64)) + slack * reach(*squares)


def _may_use_tensor_float_32() -> bool:
    return on_gpu() and tf.config.experimental.tensor_float_32_execution_enabled()
