"""`validation_data` with several workers, where Keras's own `evaluate` does not run.

Each worker evaluates all of it alone, so that all see the same figures and stop together.
"""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_idp.training.forward import training_flag
from tf_idp.training.logs import TrainingLogs
from tf_idp.training.replicas import Replicas

_BATCH_SIZE = 32  # Keras's default.


class LocalValidation(keras.callbacks.Callback):
    """Adds the `val_` logs, by the `options` of `fit`, for the callbacks that come after it."""

    def __init__(self, options: Mapping[str, Any], replicas: Replicas) -> None:
        super().__init__()
        data, self._when = options["validation_data"], options["validation_freq"]
        if isinstance(data, tuple | list):
            parts = keras.tree.lists_to_tuples([part for part in data if part is not None])
            size = options["validation_batch_size"] or _BATCH_SIZE
            data = tf.data.Dataset.from_tensor_slices(parts).batch(size)
        if not isinstance(data, tf.data.Dataset):
            raise TypeError(
                f"validation_data is a {type(data).__name__}. With several workers, pass a tuple "
                "of arrays or a batched tf.data.Dataset."
            )
        self._data, self._replicas = data.take(options["validation_steps"] or -1), replicas
        self._update = tf.function(self._evaluate, autograph=False, reduce_retracing=True)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        when = self._when
        if epoch + 1 in when if isinstance(when, list) else (epoch + 1) % when == 0:
            logs.update(self._replicas.outside_scope(self._logs))

    def _logs(self) -> dict[str, Any]:
        state, logs = TrainingLogs(self.model).empty().state, {}
        for batch in self._data:
            state, logs = self._update(state, batch)
        return {f"val_{name}": value.numpy().tolist() for name, value in logs.items()}

    def _evaluate(self, state: list[tf.Tensor], batch: Any) -> tuple[list[tf.Tensor], Any]:
        model, variables = self.model, TrainingLogs(self.model).variables
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        values = [*zip(variables, state, strict=True), *((v, v.value) for v in model.weights)]
        with keras.StatelessScope(values, collect_losses=True) as scope:
            predictions = model(x, **dict.fromkeys(training_flag(model.call), False))
            flag = dict.fromkeys(training_flag(model.compute_loss, through_kwargs=True), False)
            loss = model.compute_loss(x, y, predictions, sample_weight, **flag)
            for metric in [each for each in model.metrics if each.name == "loss"][:1]:
                metric.update_state(loss, sample_weight=tf.shape(tf.nest.flatten(x)[0])[0])
            logs = model.compute_metrics(x, y, predictions, sample_weight=sample_weight)
        return [scope.get_current_value(variable) for variable in variables], logs
