"""Each group's validation metrics on private records, with noise.

Claim: for each group, `noisy_metrics` is a Gaussian mechanism with the multiplier that it charges.

Argument: with k metrics, each scaled to [-1, 1], and a 1 for the count, a member's term has a norm
of at most √(k + 1). Only their own group's sums hold it, and those get noise of that norm times the
group's multiplier. The quotients are computed from the noisy sums alone.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_idp.privacy.budgets import Name, listed
from tf_idp.privacy.ledger import Ledger
from tf_idp.privacy.orders import Floats
from tf_idp.training.forward import training_flag
from tf_idp.workflows import shares, sums
from tf_idp.workflows.ranges import centred, checked_bounds

Metric = str | Callable[[Any, Any], Any]


def noisy_metrics(
    model: keras.Model,
    data: Any,
    ledger: Ledger,
    membership: Any = None,
    *,
    metrics: Mapping[str, Metric] | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    share: float = 0.05,
    transform: Callable[..., Any] | None = None,
    units: Any = None,
) -> dict[Name, dict[str, float]]:
    """Evaluates a model on private records, for each group, and charges that to the ledger.

    Args:
        model: A model whose weights are public or were charged.
        data: Labelled records, in any form that `PoissonBatches` takes.
        ledger: The ledger of these records.
        membership: As in `PoissonBatches`, like `transform` and `units`.
        metrics: Name to `"accuracy"`, or to a function of labels and predictions such as
            `keras.losses.mean_absolute_error`. It sees one record at a time. Default: accuracy.
        bounds: A metric's name to its lowest and highest value, which must not come from the data.
            Each record's value is clipped to them, and NaN counts as halfway. Default: 0 and 1.
        share: The part to spend of what each group has left.

    Returns:
        For each group that had budget left: its noisy `"count"`, each metric's noisy mean, and as
        `"<metric>_error"` about two standard deviations of that noise.
    """
    metrics = {"accuracy": "accuracy"} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not metrics or "count" in metrics:
        raise ValueError(f"metrics is {metrics!r}. Pass a dict, as {{'accuracy': 'accuracy'}}.")
    if unknown := set(bounds or {}) - set(metrics):
        raise ValueError(f"bounds has {listed(unknown)}, but the metrics are {listed(metrics)}.")
    ends = [checked_bounds((bounds or {}).get(key, (0, 1)), ()) for key in metrics]
    low, high = np.array(ends).T
    targets = shares.affordable(ledger, share)
    population = sums.Population.of(data, ledger, membership, transform, units)
    maker = population.traced(record_metrics(model, list(metrics.values())))

    def terms(values: Floats) -> Floats:
        return np.hstack([np.ones((len(values), 1)), centred(values, low, high)])

    multipliers = shares.multipliers(ledger.groups, targets)
    sums.charge(ledger, "validation metrics", multipliers, units)
    result = {}
    for (name, multiplier), row in zip(
        multipliers.items(), population.sums(maker, terms), strict=True
    ):
        if multiplier < math.inf:
            std = multiplier * math.sqrt(len(row))
            count, *totals = row + std * sums.gaussian(row.shape)
            means = np.clip(np.array(totals) / max(count, 1), -1, 1)
            errors = np.minimum(2 * std * np.hypot(1, means) / max(count, 1), 2)
            figures = {"count": float(max(count, 0))}
            for key, mean, error, (least, most) in zip(metrics, means, errors, ends, strict=True):
                figures[key] = float(least + (mean + 1) / 2 * (most - least))
                figures[f"{key}_error"] = float(error / 2 * (most - least))
            result[name] = figures
    return result


def record_metrics(model: keras.Model, metrics: list[Metric]) -> Callable[[Any, Any], tf.Tensor]:
    """A function from one record to its value of each metric."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"model is a {type(model).__name__}. Pass a Keras model.")
    for metric in metrics:
        if isinstance(metric, keras.Metric | type) or not (
            callable(metric) or metric == "accuracy"
        ):
            raise TypeError(
                f"A metric is {metric!r}. Pass 'accuracy', or a function of labels and "
                "predictions. Metric objects keep state, and most are no mean over records."
            )
    threshold = 0.0 if getattr(getattr(model, "loss", None), "from_logits", False) else 0.5

    @tf.autograph.experimental.do_not_convert
    def values(x: Any, y: Any) -> tf.Tensor:
        if y is None:
            raise ValueError("The records have no labels. Pass (x, y), or a transform to (x, y).")
        x, y = tf.nest.map_structure(lambda value: tf.convert_to_tensor(value)[None], (x, y))
        predicted = model(x, **dict.fromkeys(training_flag(model.call), False))
        if tf.is_tensor(y) and y.shape.rank == 1 and getattr(predicted, "shape", ()) == (1, 1):
            y = y[:, None]
        found = [
            m(y, predicted) if callable(m) else _hits(y, predicted, threshold) for m in metrics
        ]
        return tf.stack([tf.reduce_mean(tf.cast(each, tf.float32)) for each in found])

    return values


def _hits(y: Any, predicted: Any, threshold: float) -> tf.Tensor:
    if not (tf.is_tensor(y) and tf.is_tensor(predicted)):
        raise ValueError("'accuracy' needs one output and one label. Pass a function instead.")
    if predicted.shape[-1] == 1:
        return tf.reshape(tf.cast(y, tf.float32) > 0.5, predicted.shape) == (predicted > threshold)
    chosen = tf.argmax(predicted, axis=-1)
    if y.shape == predicted.shape:
        return tf.argmax(tf.cast(y, tf.float32), axis=-1) == chosen
    return tf.reshape(tf.cast(y, tf.int64), chosen.shape) == chosen
