"""Per-record losses and gradients for one physical batch."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_idp.mechanism import randomness
from tf_idp.mechanism.clipping import Explicit, RecordGradients, widened
from tf_idp.training.examples import Example
from tf_idp.training.forward import Forward, Outcome

# Without `physical_batch_size`, a physical batch's gradients may hold this many numbers.
_MOST_NUMBERS = 2**27


class PerRecord:
    """Runs a model on each record of a physical batch alone.

    Attributes:
        traced: The concrete function for one record, for the model checks to inspect.
    """

    def __init__(self, forward: Forward, spec: Example, loss_scale: float) -> None:
        self._forward, self._loss_scale = forward, loss_scale
        self._variables = list(forward.model.trainable_weights)
        self.traced = tf.function(
            lambda example, seed: self._one(example, seed, self._weights()), autograph=False
        ).get_concrete_function(spec, tf.TensorSpec([2], tf.int32))
        self._needs_loop = any(map(_defeats_vectorizing, randomness.nodes(self.traced)))

    @property
    def default_physical_size(self) -> int:
        numbers = sum(variable.shape.num_elements() for variable in self._variables)
        return max(1, _MOST_NUMBERS // max(1, numbers))

    def outcomes(self, examples: Example, seeds: tf.Tensor) -> Outcome:
        weights = self._weights()
        return self._map(lambda one, seed: self._forward(one, seed, weights), examples, seeds)

    def gradients(
        self, examples: Example, seeds: tf.Tensor
    ) -> tuple[Outcome, list[RecordGradients]]:
        weights = self._weights()
        outcome, gradients = self._map(
            lambda one, seed: self._one(one, seed, weights), examples, seeds
        )
        return outcome, [Explicit(each) for each in gradients]

    def _weights(self) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(variable.value) for variable in self._variables]

    def _one(
        self, example: Example, seed: tf.Tensor, weights: Sequence[tf.Tensor]
    ) -> tuple[Outcome, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            outcome = self._forward(example, seed, weights)
            loss = outcome.loss * self._loss_scale
        # A layer that wraps a SavedModel reads its variables directly.
        direct = [variable.value for variable in self._variables]
        found = zip(weights, *tape.gradient(loss, [list(weights), direct]), strict=True)
        return outcome, [self._dense(weight, parts) for weight, *parts in found]

    def _dense(self, weight: tf.Tensor, parts: Sequence[Any]) -> tf.Tensor:
        dense = [tf.convert_to_tensor(part) for part in parts if part is not None]
        total = widened(tf.add_n(dense or [tf.zeros_like(weight)]))
        total = total if self._loss_scale == 1 else total / self._loss_scale
        return tf.ensure_shape(total, weight.shape)

    def _map(self, function: Callable[..., Any], examples: Example, seeds: tf.Tensor) -> Any:
        one = tf.autograph.experimental.do_not_convert(lambda record: function(*record))
        if not self._needs_loop:
            return tf.vectorized_map(one, (examples, seeds), warn=False)
        first = tf.nest.map_structure(lambda values: values[0], (examples, seeds))
        signature = tf.nest.map_structure(tf.TensorSpec.from_tensor, one(first))
        return tf.map_fn(one, (examples, seeds), fn_output_signature=signature)


def _defeats_vectorizing(node: Any) -> bool:
    """Recurrent layers' loops fail under XLA when vectorized, and cuDNN's kernels gain nothing."""
    return node.op in ("While", "StatelessWhile") or node.op.startswith("Cudnn")
