"""The private step: everything from a padded batch to the updated weights.

Claim: adding one record with clip norm C to a batch moves the sum that is noised by at most C.

Argument: a record's loss and gradient depend on that record, its own seed and the weights alone
(`forward`). Its gradient is clipped to C (`clipping`), and INO's weights keep that bound (`ino`).
The noise's size, the divisor and the tail length come from the phase. All that follows the noise,
weight penalties and the optimizer's rule included, is post-processing.

The step reads nothing from the host: seeds and the phase's numbers are its inputs.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from tf_idp.mechanism.clipping import clipped_sum, wide_dtype
from tf_idp.mechanism.importance import Importance
from tf_idp.mechanism.ino import ino_weights
from tf_idp.mechanism.noise import add_noise
from tf_idp.privacy.plan import Phase, Plan
from tf_idp.training.examples import Example
from tf_idp.training.forward import Forward, Outcome
from tf_idp.training.gradients.paths import PerRecord

if TYPE_CHECKING:
    from tf_idp.training.optimizers import PrivateOptimizer


class Slots(NamedTuple):
    """A padded batch, with the axes [physical batch, slot, ...], or one physical batch of it."""

    examples: Example
    present: tf.Tensor
    clip_norms: tf.Tensor
    seeds: tf.Tensor


class Settings(NamedTuple):
    """A phase's public numbers, as float64 tensors."""

    noise_std: tf.Tensor
    divisor: tf.Tensor
    tail_length: tf.Tensor

    @classmethod
    def of(cls, plan: Plan, phase: Phase, importance: Importance | None) -> "Settings":
        tail_length = 0.0
        if importance is not None:
            tail_length = importance.fraction * math.fsum(
                group.size * phase.sample_rates[name] * phase.clip_norms[name]
                for name, group in plan.groups.items()
                if phase.sample_rates[name]
            )
        values = phase.noise_std, phase.batch_size, tail_length
        return cls(*(tf.constant(value, tf.float64) for value in values))


class Report(NamedTuple):
    """What the training logs are made from. It is not private."""

    outcome: Outcome
    finite: tf.Tensor
    penalty: tf.Tensor


class PrivateStep:
    def __init__(self, forward: Forward, per_record: PerRecord, optimizer: "PrivateOptimizer"):
        self._forward, self._per_record, self._optimizer = forward, per_record, optimizer
        self._variables = list(forward.model.trainable_weights)

    def __call__(self, slots: Slots, settings: Settings, noise_seeds: tf.Tensor) -> Report:
        sums, outcome, finite = self._weighted_sum(slots, settings.tail_length)
        noisy = add_noise(sums, settings.noise_std, noise_seeds)
        with tf.GradientTape() as tape:
            penalty = self._forward.penalty()
        slopes = tape.gradient(penalty, [variable.value for variable in self._variables])
        gradients = []
        for total, slope, variable in zip(noisy, slopes, self._variables, strict=True):
            mean = tf.cast(total / tf.cast(settings.divisor, total.dtype), variable.dtype)
            gradients.append(mean if slope is None else mean + tf.convert_to_tensor(slope))
        self._optimizer._apply_private(gradients, self._variables)
        return Report(outcome, finite, penalty)

    def _weighted_sum(
        self, slots: Slots, tail_length: tf.Tensor
    ) -> tuple[list[tf.Tensor], Outcome, tf.Tensor]:
        if slots.present.shape[0] == 1:
            piece = _piece(slots, 0)
            outcome, gradients = self._per_record.gradients(piece.examples, piece.seeds)
            weights = self._weights(outcome.loss, piece, tail_length)
            sums, finite = clipped_sum(gradients, piece.clip_norms, weights)
            return sums, outcome, finite

        ranked = None
        if self._optimizer._importance is not None:
            # One ranking must cover all physical batches, which takes a pass of its own.
            _, losses = _scan(self._losses, [], slots)
            flat = slots._replace(present=_flat(slots.present), clip_norms=_flat(slots.clip_norms))
            ranked = tf.reshape(self._weights(losses, flat, tail_length), slots.present.shape)

        def add(totals: list[tf.Tensor], piece: Slots, index: tf.Tensor) -> tuple[Any, Any]:
            outcome, gradients = self._per_record.gradients(piece.examples, piece.seeds)
            weights = self._weights(outcome.loss, piece, None) if ranked is None else ranked[index]
            sums, finite = clipped_sum(gradients, piece.clip_norms, weights)
            return [a + b for a, b in zip(totals, sums, strict=True)], (outcome, finite)

        zeros = [tf.zeros(v.shape, wide_dtype(tf.as_dtype(v.dtype))) for v in self._variables]
        sums, (outcome, finite) = _scan(add, zeros, slots)
        return sums, outcome, finite

    def _losses(self, carried: Any, piece: Slots, index: tf.Tensor) -> tuple[Any, tf.Tensor]:
        return carried, self._per_record.outcomes(piece.examples, piece.seeds).loss

    def _weights(self, losses: tf.Tensor, slots: Slots, tail_length: tf.Tensor) -> tf.Tensor:
        counts = slots.present & tf.math.is_finite(losses)
        importance = self._optimizer._importance
        if importance is None:
            return tf.cast(counts, tf.float64)
        lengths = tf.where(counts, slots.clip_norms, tf.zeros_like(slots.clip_norms))
        return ino_weights(losses, lengths, tail_length, importance)


def _piece(slots: Slots, index: Any) -> Slots:
    return tf.nest.map_structure(lambda values: values[index], slots)


def _flat(values: tf.Tensor) -> tf.Tensor:
    """Merges the axes [physical batch, slot]."""
    return tf.reshape(values, tf.concat([[-1], tf.shape(values)[2:]], axis=0))


def _scan(body: Callable[..., tuple[Any, Any]], carried: Any, slots: Slots) -> tuple[Any, Any]:
    """Runs `body` on one physical batch at a time. Returns what it carried, and its results."""
    count = slots.present.shape[0]
    traced = tf.function(body, autograph=False).get_concrete_function(
        carried, _piece(slots, 0), tf.constant(0)
    )
    layout = traced.structured_outputs[1]
    arrays = [
        tf.TensorArray(leaf.dtype, size=count, element_shape=leaf.shape)
        for leaf in tf.nest.flatten(layout)
    ]

    def advance(index: tf.Tensor, carried: Any, arrays: list[tf.TensorArray]) -> tuple[Any, ...]:
        carried, result = traced(carried, _piece(slots, index), index)
        leaves = tf.nest.flatten(result)
        return index + 1, carried, [a.write(index, v) for a, v in zip(arrays, leaves, strict=True)]

    _, carried, arrays = tf.while_loop(
        lambda index, *_: index < count,
        advance,
        (0, carried, arrays),
        parallel_iterations=1,
        maximum_iterations=count,
    )
    return carried, tf.nest.pack_sequence_as(layout, [_flat(array.stack()) for array in arrays])
