"""Importance functions for INO (Tian et al., "INO-SGD", 2026)."""

import dataclasses

import tensorflow as tf

from tf_idp.privacy import arguments


@dataclasses.dataclass(frozen=True, kw_only=True)
class BetaTail:
    """Gives less weight to the records with the lowest losses.

    Importance rises from 0 to 1 along the Beta(alpha, beta) distribution function.

    Attributes:
        fraction: The length of that rise, as a share of the expected sum of a batch's clip norms.
        alpha: Above 1, the weights stay low for longer.
        beta: Above 1, the weights reach 1 sooner.
    """

    fraction: float = 0.25
    alpha: float = 1.0
    beta: float = 1.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = arguments.positive(field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, value)

    def _integral(self, upper: tf.Tensor) -> tf.Tensor:
        """The integral of the importance from 0 to `upper`, a float64 tensor within [0, 1]."""
        if self.beta == 1:  # The same value, without `betainc`, which is slow under XLA.
            return upper ** (self.alpha + 1) / (self.alpha + 1)
        alpha, beta = tf.constant(self.alpha, tf.float64), tf.constant(self.beta, tf.float64)
        first_moment = alpha / (alpha + beta) * tf.math.betainc(alpha + 1, beta, upper)
        return upper * tf.math.betainc(alpha, beta, upper) - first_moment
