"""Training loss and metrics, which are as sensitive as the data.

Keras's `model.export` and TensorFlow's checkpoints save the metrics' variables, so training never
writes to them. Their state is passed from step to step as plain tensors.
"""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_idp.training.examples import unpack
from tf_idp.training.step import Report, Slots


class TrainingLogs:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._variables = list({id(v): v for m in model.metrics for v in m.variables}.values())

    def initial_state(self) -> list[tf.Tensor]:
        with self._scope([variable.value for variable in self._variables]) as scope:
            self._model.reset_metrics()
        return self._state(scope)

    def update(
        self, state: Sequence[tf.Tensor], slots: Slots, report: Report
    ) -> tuple[list[tf.Tensor], dict[str, tf.Tensor], tf.Tensor]:
        """Returns the new state, the logs, and how many records were drawn and were not finite."""
        present = tf.reshape(slots.present, [-1])
        counted = present & tf.math.is_finite(report.outcome.loss)
        rows = tf.where(counted)[:, 0]
        outcome = tf.nest.map_structure(lambda values: tf.gather(values, rows), report.outcome)
        x, y, sample_weight = unpack(
            tf.nest.map_structure(lambda v: tf.gather(_merged(v), rows), slots.examples)
        )
        predictions = tf.nest.map_structure(lambda values: values[:, 0], outcome.predictions)
        for index, mask in outcome.masks.items():
            tf.nest.flatten(predictions)[index]._keras_mask = mask[:, 0]

        with self._scope(state) as scope:
            for variable in self._variables:
                if id(variable) in outcome.tracked:
                    variable.assign_add(tf.reduce_sum(outcome.tracked[id(variable)], axis=0))
            losses = outcome.loss + tf.cast(report.penalty, outcome.loss.dtype)
            for metric in [each for each in self._model.metrics if each.name == "loss"][:1]:
                metric.update_state(losses)
            logs = self._model.compute_metrics(x, y, predictions, sample_weight=sample_weight)
        lost = present & ~(counted & report.finite)
        counts = tf.reduce_sum(tf.cast([present, lost], tf.int64), axis=1)
        return self._state(scope), logs, counts

    def _scope(self, state: Sequence[tf.Tensor]) -> keras.StatelessScope:
        return keras.StatelessScope(list(zip(self._variables, state, strict=True)))

    def _state(self, scope: keras.StatelessScope) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(scope.get_current_value(v)) for v in self._variables]


def _merged(values: Any) -> tf.Tensor:
    return tf.reshape(values, [values.shape[0] * values.shape[1], *values.shape[2:]])
