"""Gaussian noise on the sum of clipped gradients."""

import math
from collections.abc import Sequence

import tensorflow as tf

# One draw of TensorFlow's Gaussian never exceeds 5.68 σ (about 5.3 σ under XLA), so a larger value
# would betray a record. The scaled sum of three is as Gaussian, and reaches beyond 9 σ.
DRAWS = 3


def add_noise(sums: Sequence[tf.Tensor], noise_std: tf.Tensor, seeds: tf.Tensor) -> list[tf.Tensor]:
    """Adds independent N(0, noise_std²) to every number, with one seed for each of `DRAWS`.

    All tensors take their noise from one long vector, so no two share any.
    """
    sizes = [math.prod(total.shape) for total in sums]
    dtype = tf.float64 if any(total.dtype == tf.float64 for total in sums) else tf.float32
    draws = [tf.random.stateless_normal([sum(sizes)], seeds[i], dtype=dtype) for i in range(DRAWS)]
    noise = tf.add_n(draws) * tf.cast(noise_std / math.sqrt(DRAWS), dtype)
    return [
        total + tf.cast(tf.reshape(part, total.shape), total.dtype)
        for total, part in zip(sums, tf.split(noise, sizes), strict=True)
    ]
