"""Normalization that fills missing values."""

from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="tf_idp")
class FillingNormalization(keras.layers.Normalization):
    """Normalizes like Keras's layer, and reads NaN as the mean. Saved models refer to it by name.

    Infinity is no missing value, and stays as it is.
    """

    def build(self, input_shape: Any) -> None:
        with tf.init_scope():  # Else the statistics would belong to the first trace that uses them.
            super().build(input_shape)

    def call(self, inputs: Any) -> Any:
        inputs = tf.cast(inputs, self.compute_dtype)
        return super().call(tf.where(tf.math.is_nan(inputs), self.mean, inputs))
