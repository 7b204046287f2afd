"""A `Normalization` layer from noisy means and variances.

Claim: for each group, `noisy_normalization` is a Gaussian mechanism with the multiplier it charges.

Argument: a value z, scaled to [-1, 1], gives the terms (1/2, z, 2z² - 1), and a missing one gives
zeros. With d features, a member's term therefore has a norm of at most 1.5 √d. All groups share one
sum, whose noise is that norm times a common multiplier; a stricter group's terms are scaled down by
the common multiplier over its own. The layer is computed from the noisy sum alone.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_idp.privacy.ledger import Ledger
from tf_idp.privacy.orders import Floats
from tf_idp.training import lineage
from tf_idp.training.filling import FillingNormalization
from tf_idp.workflows import shares, sums
from tf_idp.workflows.ranges import centred, checked_bounds


def noisy_normalization(
    data: Any,
    ledger: Ledger,
    membership: Any = None,
    *,
    bounds: tuple[Any, Any],
    share: float = 0.05,
    transform: Callable[..., Any] | None = None,
    units: Any = None,
    name: str | None = None,
) -> keras.layers.Normalization:
    """Stands in for `Normalization.adapt` on private records, and charges that to the ledger.

    Args:
        data: Records in any form that `PoissonBatches` takes. The statistics are those of `x`, for
            each entry of its last axis. NaN counts as missing.
        ledger: The ledger of these records.
        membership: As in `PoissonBatches`, like `transform` and `units`.
        bounds: `(low, high)`, each a number or one for each feature, to which values are clipped.
            They must not come from the data. The tighter they are, the less the noise matters.
        share: The part to spend of what each group has left.
        name: The layer's name.

    Returns:
        A `Normalization` layer that also fills missing values: it reads NaN as the noisy mean.
    """
    targets = shares.affordable(ledger, share)
    population = sums.Population.of(data, ledger, membership, transform, units)
    maker = population.traced(_features)
    shape = tuple(maker.spec[0].shape[-1:])
    low, high = checked_bounds(bounds, shape)
    keras.layers.Normalization(name=name or "unused")  # A bad name must cost nothing.

    def terms(values: Floats) -> Floats:
        values = values.reshape(len(values), -1, low.size)
        z, present = centred(values, low, high), ~np.isnan(values)
        return np.hstack([(present * each).mean(axis=1) for each in (0.5, z, 2 * z**2 - 1)])

    common, multipliers = shares.pooled(ledger.groups, shares.multipliers(ledger.groups, targets))
    event_id = sums.charge(ledger, "means and variances", multipliers, units)
    norm = 1.5 * math.sqrt(low.size)
    total = sums.noisy_total(population.sums(maker, terms), norm, common, multipliers)
    halves, firsts, seconds = total.reshape(3, *shape)
    counts = np.maximum(2 * halves, common * norm)
    mean = np.clip(firsts / counts, -1, 1)
    # A variance below its own noise may be all noise, and dividing by it would blow a feature up.
    variance = np.clip((seconds / counts + 1) / 2 - mean**2, common * norm / counts, 1)
    layer = FillingNormalization(
        axis=-1 if shape else None,
        mean=(low + (mean + 1) / 2 * (high - low)).tolist(),
        variance=(variance * ((high - low) / 2) ** 2).tolist(),
        name=name,
    )
    lineage.mark_released(layer, event_id)
    return layer


@tf.autograph.experimental.do_not_convert
def _features(x: Any, _: Any) -> tf.Tensor:
    if not tf.is_tensor(x) or x.dtype == tf.string:
        raise TypeError("x must be one array of numbers. Pass a transform that picks it out.")
    return tf.cast(x, tf.float32)
