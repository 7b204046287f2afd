"""Batch normalization that trains its scale and offset, but never looks at the batch."""

from typing import Any

import keras


@keras.saving.register_keras_serializable(package="tf_idp")
class FixedBatchNormalization(keras.layers.BatchNormalization):
    """Normalizes by its stored statistics, in training too. Saved models refer to it by name.

    Keras's own layer does that only when frozen, and then a saved model forgets that its scale and
    offset were meant to train.
    """

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        ops, dtype = keras.ops, keras.backend.result_type(inputs.dtype, "float32")
        shape = [1] * len(inputs.shape)
        shape[self.axis] = -1

        def spread(weight: Any) -> Any:
            return ops.reshape(ops.cast(weight, dtype), shape)

        # Scale and offset each meet the records in one operation, which makes them fast weights.
        centred = ops.cast(inputs, dtype) - spread(self.moving_mean)
        outputs = centred * ops.rsqrt(spread(self.moving_variance) + self.epsilon)
        outputs = outputs * spread(self.gamma) if self.scale else outputs
        outputs = outputs + spread(self.beta) if self.center else outputs
        return ops.cast(outputs, self.compute_dtype)


def uses_batch_statistics(layer: keras.Layer) -> bool:
    is_fixed = isinstance(layer, FixedBatchNormalization) or not layer.trainable
    return isinstance(layer, keras.layers.BatchNormalization) and not is_fixed
