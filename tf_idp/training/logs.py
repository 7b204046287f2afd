"""Training loss and metrics, which are as sensitive as the data.

Keras's `model.export` and TensorFlow's checkpoints save the metrics' variables, so training never
writes to them. Their state is passed from step to step as plain tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_idp.training.examples import unpack
from tf_idp.training.feed import Piece
from tf_idp.training.forward import Outcome, scaled


class Tally(NamedTuple):
    """The logs so far.

    Attributes:
        state: The values of the metrics' variables.
        counts: How many records were drawn, and how many of them were not finite.
    """

    state: list[tf.Tensor]
    counts: tf.Tensor
    logs: dict[str, Any]


class TrainingLogs:
    def __init__(self, model: keras.Model, unit: Any = None) -> None:
        """`unit` is as in `Forward`. The logs are in the labels' own unit again."""
        self._model, self._unit = model, unit
        self.variables = list({id(v): v for m in model.metrics for v in m.variables}.values())

    def empty(self) -> Tally:
        with self._scope([tf.zeros(v.shape, v.dtype) for v in self.variables]) as scope:
            self._model.reset_metrics()
        return Tally(self._state(scope), tf.zeros([2], tf.int64), {})

    def traced(self, *report: Any) -> Callable[..., Tally]:
        """`update`, for a piece, outcome and `finite` with these specs."""
        if self._model.run_eagerly:
            return self.update
        specs = self.empty(), *report, tf.TensorSpec([], tf.float64)
        update = tf.function(self.update, autograph=False).get_concrete_function(*specs)
        return lambda tally, *rest: update(tally._replace(logs={}), *rest)

    def update(
        self, tally: Tally, piece: Piece, outcome: Outcome, finite: tf.Tensor, penalty: tf.Tensor
    ) -> Tally:
        present = piece.shares > 0
        counted = present & tf.math.is_finite(outcome.loss)
        rows = tf.where(counted)[:, 0]
        outcome, examples = tf.nest.map_structure(
            lambda values: tf.gather(values, rows), (outcome, piece.examples)
        )
        x, y, sample_weight = unpack(examples)
        predictions = tf.nest.map_structure(lambda values: values[:, 0], outcome.predictions)
        losses = outcome.loss + tf.cast(penalty, outcome.loss.dtype)
        if self._unit is not None:
            unit = tf.convert_to_tensor(self._unit)
            predictions = tf.nest.map_structure(lambda each: scaled(each, unit), predictions)
            losses = scaled(losses, unit**2)
        for index, mask in outcome.masks.items():
            tf.nest.flatten(predictions)[index]._keras_mask = mask[:, 0]

        with self._scope(tally.state) as scope:
            for variable in self.variables:
                if id(variable) in outcome.tracked:
                    variable.assign_add(tf.reduce_sum(outcome.tracked[id(variable)], axis=0))
            for metric in [each for each in self._model.metrics if each.name == "loss"][:1]:
                metric.update_state(losses)
            logs = self._model.compute_metrics(x, y, predictions, sample_weight=sample_weight)
        lost = present & ~(counted & finite)
        counts = tf.reduce_sum(tf.cast([present, lost], tf.int64), axis=1)
        return Tally(self._state(scope), tally.counts + counts, dict(logs))

    def _scope(self, state: Sequence[tf.Tensor]) -> keras.StatelessScope:
        return keras.StatelessScope(list(zip(self.variables, state, strict=True)))

    def _state(self, scope: keras.StatelessScope) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(scope.get_current_value(v)) for v in self.variables]
