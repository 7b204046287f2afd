"""What a model's scores mean, and the labels that follow from them."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

NO_LABEL = -1

_EXCLUSIVE = ("categorical", "kldivergence", "kld")
_REGRESSION = ("mean", "mse", "mae", "mape", "msle", "huber", "logcosh", "poisson", "cosine")


class Classes(NamedTuple):
    """How to read an output's last axis.

    Attributes:
        threshold: Above it, each column is a yes of its own. `None` if the highest column wins.
    """

    threshold: float | None


def classes_of(scores: tf.Tensor, loss: Any) -> Classes | None:
    """Judged by the last activation and the loss; `None` if these are no class scores."""
    activation, name = _last_op(scores), _name_of(loss)
    is_wide = width(scores) != 1
    if is_wide and (activation == "Softmax" or any(word in name for word in _EXCLUSIVE)):
        return Classes(None)
    if activation == "Sigmoid":
        return Classes(0.5)
    if "hinge" in name:
        return Classes(0.0)
    if name.startswith(("binary", "bce")):
        from_logits = isinstance(loss, keras.losses.Loss) and loss.get_config().get("from_logits")
        return Classes(0.0 if from_logits else 0.5)
    return Classes(None) if is_wide and not name.startswith(_REGRESSION) else None


def width(scores: tf.Tensor) -> int | None:
    if scores.shape.rank is None:
        return None
    return scores.shape[-1] if scores.shape.rank > 1 else 1


def labels(scores: tf.Tensor, classes: Classes) -> tf.Tensor:
    """A NaN gives `NO_LABEL`: it would else pass for class 0."""
    if classes.threshold is None:
        return _unless(_has_nan(scores), tf.argmax(scores, axis=-1))
    if scores.shape.rank != 1 and width(scores) == 1:
        scores = scores[..., 0]
    return _unless(tf.math.is_nan(scores), scores > classes.threshold)


def best(scores: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The labels and scores of the highest columns, best first."""
    values, indices = tf.math.top_k(scores, count)
    has_nan = _has_nan(scores)[..., None]
    nan = tf.constant(float("nan"), values.dtype)
    return _unless(has_nan, indices), tf.where(has_nan, nan, values)


def rounded(values: tf.Tensor, decimals: int) -> tf.Tensor:
    scale = tf.constant(10.0**decimals, tf.float64)
    whole = tf.round(tf.cast(values, tf.float64) * scale)
    # A negative zero would give away the sign that rounding was to hide.
    whole = tf.where(tf.equal(whole, 0), tf.zeros_like(whole), whole)
    return tf.cast(whole / scale, values.dtype)


def _has_nan(scores: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(tf.math.is_nan(scores), axis=-1)


def _unless(is_unknown: tf.Tensor, found: tf.Tensor) -> tf.Tensor:
    return tf.where(is_unknown, tf.constant(NO_LABEL, tf.int64), tf.cast(found, tf.int64))


def _last_op(tensor: tf.Tensor) -> str:
    while tensor.op.type in ("Identity", "Cast", "Reshape", "Squeeze", "EnsureShape"):
        tensor = tensor.op.inputs[0]
    return tensor.op.type


def _name_of(loss: Any) -> str:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return name.replace("_", "").lower()
