"""`check_model`: shows how a model's gradients are computed, and tests them on made-up records."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_idp.mechanism import hardware
from tf_idp.mechanism.clipping import clipped_sum
from tf_idp.privacy.statement import table
from tf_idp.training.batches import PoissonBatches
from tf_idp.training.checks import synthetic
from tf_idp.training.compiled import checked_paths
from tf_idp.training.examples import Example
from tf_idp.training.forward import Forward
from tf_idp.training.gradients.batched import Batched
from tf_idp.training.loop import private_optimizer
from tf_idp.training.replicas import Replicas, replicas_of

_RECORDS = 3


class WeightPath(NamedTuple):
    """A trainable weight, whether it takes the fast path, and how or why not."""

    weight: str
    fast: bool
    detail: str


@dataclasses.dataclass(frozen=True, repr=False)
class ModelCheck:
    """What `check_model` found. It prints as a table.

    Attributes:
        records: How the records of a batch are kept apart.
        weights: The path of each trainable weight.
        error: The clipped sum's relative distance from that of a loop over records.
        ok: Whether that is as small as rounding explains.
    """

    records: str
    weights: tuple[WeightPath, ...]
    error: float
    ok: bool

    def __repr__(self) -> str:
        rows = [(w.weight, "fast" if w.fast else "per record", w.detail) for w in self.weights]
        verdict = "matches" if self.ok else "DOES NOT MATCH"
        return (
            f"Records are processed by {self.records}.\n\n"
            f"{table([('weight', 'path', 'how, or why not fast'), *rows])}\n\n"
            f"The clipped sum {verdict} a loop over records (relative error {self.error:.1e})."
        )


def check_model(model: keras.Model, batches: PoissonBatches) -> ModelCheck:
    """Checks a privately compiled model without training it or spending any budget.

    Only the shapes and types of `batches` are used; the records are synthetic.

    Raises:
        PrivacyError: With every reason for which `fit` would refuse the model, such as a custom
            layer that mixes records.
    """
    optimizer = private_optimizer(model)
    if not isinstance(batches, PoissonBatches):
        raise TypeError(f"batches is a {type(batches).__name__}. Pass a tf_idp.PoissonBatches.")
    replicas = replicas_of(model)
    return replicas.outside_scope(lambda: _checked(model, optimizer, batches, replicas))


def _checked(
    model: keras.Model, optimizer: Any, batches: PoissonBatches, replicas: Replicas
) -> ModelCheck:
    spec, rng = batches._maker.spec, np.random.default_rng(0)
    forward, choice = checked_paths(model, optimizer, spec, batches._maker.layers, replicas)[0]
    examples = tf.nest.map_structure(lambda each: synthetic(each, _RECORDS, rng), spec)
    seeds = tf.constant(rng.integers(0, 2**31, (_RECORDS, 2)), tf.int32)

    rows = _loop(forward, examples, seeds, isinstance(choice.per_record, Batched))
    norms = np.linalg.norm(rows, axis=1)
    shares = np.linspace(0.3, 0.7, _RECORDS)  # Of its norm, to which each record is clipped.

    @tf.function(jit_compile=bool(model.jit_compile), autograph=False)
    def private_sum(examples: Example, seeds: tf.Tensor) -> list[tf.Tensor]:
        with hardware.compiled_with(xla=bool(model.jit_compile)):
            gradients = choice.per_record.assembled(choice.per_record.parts(examples, seeds)[1])
            clip_norms, weights = tf.constant(shares * norms), tf.ones(_RECORDS, tf.float64)
            return clipped_sum(gradients, clip_norms, weights)[0]

    expected, found = shares @ rows, _flat(private_sum(examples, seeds))
    error = float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-30))
    is_half = "16" in model.compute_dtype or any(
        "16" in each.compute_dtype for each in model.layers
    )
    pairs = zip(model.trainable_weights, choice.weights, strict=True)
    weights = tuple(WeightPath(variable.path, *path) for variable, path in pairs)
    return ModelCheck(choice.description, weights, error, error < (0.05 if is_half else 0.01))


def _loop(forward: Forward, examples: Example, seeds: tf.Tensor, batched: bool) -> Any:
    """One flat gradient for each record, each by a backward pass of its own."""
    variables = [forward.own(each) for each in forward.model.trainable_weights]

    @tf.function(jit_compile=bool(forward.model.jit_compile), autograph=False)
    def gradient(examples: Example, seeds: tf.Tensor, index: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            if batched:  # The record needs its own row of the batch's dropout masks.
                loss = forward.batch(examples, seeds[0], [])[0].loss[index]
            else:
                example = tf.nest.map_structure(lambda values: values[index], examples)
                loss = forward(example, seeds[index], []).loss
        found = tape.gradient(loss, variables, unconnected_gradients="zero")
        return [tf.convert_to_tensor(each) for each in found]

    return np.array([_flat(gradient(examples, seeds, tf.constant(i))) for i in range(_RECORDS)])


def _flat(tensors: Sequence[tf.Tensor]) -> Any:
    return np.concatenate([np.ravel(tf.cast(each, tf.float64)) for each in tensors])
