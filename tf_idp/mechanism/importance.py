"""Importance functions for INO (Tian et al., "INO-SGD", 2026).

INO's bound needs a function that never falls and stays within [0, 1], and its exact integral.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_idp.privacy import arguments
from tf_idp.privacy.errors import PrivacyError
from tf_idp.privacy.plan import Plan

_FRACTION = 0.8
_CELLS = 1024


class UnfitImportanceError(PrivacyError, ValueError):
    """With this function, one record could move the sum by more than its clip norm."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class BetaTail:
    """Gives less weight to the records with the lowest losses.

    Importance rises from 0 to 1 along the Beta(alpha, beta) distribution function.

    Attributes:
        fraction: The length of that rise, as a share of the expected sum of a batch's clip norms.
        alpha: The larger, the longer the weights stay low.
        beta: The larger, the sooner the weights reach 1.
    """

    fraction: float = _FRACTION
    alpha: float = 4.0
    beta: float = 2.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = arguments.positive(field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, value)

    def _integral(self, upper: tf.Tensor) -> tf.Tensor:
        """The integral of the importance from 0 to `upper`, a float64 tensor within [0, 1]."""
        if self.alpha.is_integer() and self.beta.is_integer() and self.alpha + self.beta <= 20:
            # The same value as a polynomial, since `betainc` is slow under XLA.
            a, n = int(self.alpha), int(self.alpha + self.beta)
            return tf.add_n(
                [
                    (j - a) * math.comb(n, j) / n * upper**j * (1 - upper) ** (n - j)
                    for j in range(a + 1, n + 1)
                ]
            )
        alpha, beta = tf.constant(self.alpha, tf.float64), tf.constant(self.beta, tf.float64)
        first_moment = alpha / (alpha + beta) * tf.math.betainc(alpha + 1, beta, upper)
        return upper * tf.math.betainc(alpha, beta, upper) - first_moment


@dataclasses.dataclass(frozen=True, init=False)
class CustomTail:
    """An importance function of your own.

    The function is read once, at 1,025 evenly spaced points, and training uses the straight lines
    between them. What is checked is thus exactly what is used, and what is saved with the model.

    Args:
        function: From a float in [0, 1], the place in the tail by rising loss, to an importance.
            It must never fall, and must stay within [0, 1]. Beyond the tail, importance is 1.
        fraction: The tail's length, as a share of the expected sum of a batch's clip norms.
    """

    fraction: float
    _values: tuple[float, ...] = dataclasses.field(repr=False)

    def __init__(self, function: Callable[[float], float], *, fraction: float = _FRACTION) -> None:
        if not callable(function):
            raise TypeError(f"function is {function!r}. Pass one such as lambda u: u**2.")
        values = tuple(float(function(cell / _CELLS)) for cell in range(_CELLS + 1))
        for cell, value in enumerate(values):
            if not (values[cell - 1] if cell else 0) <= value <= 1:
                fault = "falls to" if 0 <= value <= 1 else "is"
                raise UnfitImportanceError(
                    f"The importance function {fault} {value:g} at {cell / _CELLS:g}. It must be "
                    "non-decreasing and within [0, 1], or one record could outweigh its clip norm."
                )
        object.__setattr__(self, "fraction", arguments.positive("fraction", fraction))
        object.__setattr__(self, "_values", values)

    def _integral(self, upper: tf.Tensor) -> tf.Tensor:
        values = np.array(self._values)
        before = np.concatenate([[0], np.cumsum(values[:-1] + values[1:])[:-1] / 2])
        table = tf.constant(np.stack([before, values[:-1], np.diff(values)], axis=1))
        cell = tf.minimum(tf.floor(upper * _CELLS), _CELLS - 1)
        area, height, rise = tf.unstack(tf.gather(table, tf.cast(cell, tf.int32)), axis=-1)
        part = upper * _CELLS - cell
        return (area + part * (height + rise * part / 2)) / _CELLS


Importance = BetaTail | CustomTail


def for_plan(value: Any, plan: Plan) -> Importance | None:
    """The optimizer's `importance=`. INO chases noisy labels, which no correction can undo."""
    if isinstance(value, str) and value == "auto":
        return None if plan.correction else BetaTail()
    if value is None or type(value) in (BetaTail, CustomTail):
        return value
    if callable(value) and not isinstance(value, type):
        return CustomTail(value)
    raise TypeError(
        f"importance is {value!r}. Pass tf_idp.BetaTail(...), tf_idp.CustomTail(function) or None."
    )


def to_config(importance: Importance | None) -> dict[str, Any] | None:
    if isinstance(importance, CustomTail):
        return {"fraction": importance.fraction, "values": list(importance._values)}
    return None if importance is None else dataclasses.asdict(importance)


def from_config(config: Mapping[str, Any] | None) -> Importance | None:
    if config is None:
        return None
    if "values" not in config:
        return BetaTail(**config)
    return CustomTail(lambda u: config["values"][round(u * _CELLS)], fraction=config["fraction"])
