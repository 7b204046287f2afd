"""Runs a model's loss on batches of synthetic records, and watches what it computes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_idp.training.examples import Example, unpack
from tf_idp.training.forward import Forward, detached, reattached
from tf_idp.training.gradients.routes import ancestors
from tf_idp.training.synthetic import synthetic, synthetic_targets

_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")


class Run(NamedTuple):
    """The loss of one batch, and what it computed from the predictions and the weights.

    Attributes:
        fingerprints: For each such tensor, a number that changes when the tensor does.
        sizes: Those of the tensors that join two operands, as a matrix of similarities does.
        signs: For each record, those of the gradients of its outputs that are single numbers.
        is_random: Whether the loss depends on random numbers.
    """

    loss: Any
    fingerprints: Any
    sizes: Any
    signs: Any
    is_random: Any


# Takes the numbers of some records, those of the predictions to pair them with, and a seed.
Runner = Callable[[Any, Any, int], Run]


def loss_runner(forward: Forward, spec: Example, count: int, size: int | None) -> Runner:
    """Traces the loss for batches of `size`, or of any size, out of `count` records.

    Predictions are made up too, and weights of zero replaced, so a model's start hides nothing.
    The model itself then runs only if the loss reaches into it.
    """
    rng, model = np.random.default_rng(0), forward.model
    inputs = tf.nest.map_structure(lambda each: synthetic(each, count, rng), spec[0])
    targets = tf.nest.map_structure(lambda each: synthetic_targets(each, count, rng), spec[1:])

    def trace(rows: tf.Tensor, guesses: tf.Tensor, seed: tf.Tensor) -> Run:
        examples = tf.nest.map_structure(lambda each: tf.gather(each, rows), (inputs, *targets))
        x, y, sample_weight = unpack(examples)
        weights = [_without_zeros(forward.own(each)) for each in model.trainable_weights]
        with forward._scope(seed, list(zip(model.trainable_weights, weights, strict=True))):
            real = forward.predict(x)
            outputs = [_made_up(each, guesses, count, rng) for each in detached(real)]
            floats = [each[""] for each in outputs if each[""].dtype.is_floating]
            scores = [v for v in floats if v.shape.rank and v.shape[1:].num_elements() == 1]
            with tf.GradientTape() as tape:
                tape.watch(scores)
                loss = forward._loss(x, y, reattached(outputs, like=real), sample_weight)
        found = tape.gradient(loss, scores, unconnected_gradients="zero") if scores else []
        columns = [tf.cast(tf.reshape(each, [-1]), tf.float32) for each in (0 * rows, *found)]
        signs = tf.sign(tf.stack(columns, axis=1))
        return _observed(tf.reduce_mean(loss), [*weights, *floats], signs)

    numbers, seed = tf.TensorSpec([size], tf.int32), tf.TensorSpec([2], tf.int32)
    traced = tf.function(trace, autograph=False).get_concrete_function(numbers, numbers, seed)

    def run(rows: Any, guesses: Any, seed: int) -> Run:
        found = traced(*(tf.constant(each, tf.int32) for each in (rows, guesses, [0, seed])))
        return Run(*(each.numpy() for each in found))

    return run


def _without_zeros(weight: tf.Variable) -> tf.Tensor:
    return tf.where(weight == 0, 0.1 * _pattern(tf.shape(weight), weight.dtype), weight)


def _made_up(
    output: dict[str, tf.Tensor], rows: tf.Tensor, count: int, rng: np.random.Generator
) -> dict[str, tf.Tensor]:
    """Each record's own numbers, which pass for probabilities and logits, with the real mask."""
    real = output[""]
    if not (real.dtype.is_floating and real.shape.rank and real.shape[1:].is_fully_defined()):
        return output
    keys = tf.gather(rng.uniform(100, 200, count).astype(np.float32), rows)
    places = 2 + _pattern(real.shape[1:], tf.float32)
    values = 0.05 + 0.9 * (tf.tensordot(keys, places, 0) % 1)
    masks = {key: each for key, each in output.items() if key == "_keras_mask"}
    return masks | {"": tf.cast(values, real.dtype)}


def _observed(loss: tf.Tensor, learned: Sequence[tf.Tensor], signs: tf.Tensor) -> Run:
    """Reads the graph that is being traced, from the tensors `learned` up to `loss`."""
    needed, reached = ancestors([loss]), {each.ref() for each in learned}
    tensors, joined = [loss], list[tf.Tensor]()
    for op in loss.graph.get_operations():
        operands = sum(each.ref() in reached for each in op.inputs)
        if op in needed and operands and op.type not in ("OnesLike", "ZerosLike"):
            found = [each for each in op.outputs if each.dtype.is_floating]
            reached.update(each.ref() for each in found)
            tensors += found
            joined += found if operands > 1 or op.type in _PRODUCTS else []
    return Run(
        tf.cast(loss, tf.float64),
        tf.stack([_fingerprint(each) for each in tensors]),
        tf.stack([tf.size(each) for each in (loss, *joined)]),
        signs,
        tf.constant(any("Random" in op.type or "PyFunc" in op.type for op in needed)),
    )


def _fingerprint(values: tf.Tensor) -> tf.Tensor:
    flat = tf.cast(tf.reshape(values, [-1]), tf.float32)
    scale = tf.math.rsqrt(tf.cast(tf.size(flat), tf.float32))
    return tf.reduce_sum(flat * _pattern(tf.shape(flat), tf.float32)) * scale


def _pattern(shape: Any, dtype: tf.DType) -> tf.Tensor:
    """Fixed, irregular numbers from -1 to 1."""
    places = tf.range(tf.reduce_prod(tf.convert_to_tensor(shape, tf.int32)))
    return tf.cast(tf.reshape(tf.cos(tf.cast(places, tf.float32) * 2.4), shape), dtype)
