"""Puts preprocessing that training did in a `transform` in front of the served model."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_idp.mechanism import randomness
from tf_idp.mechanism.sources import call_on_record
from tf_idp.training.layers import noting_layers


class Preprocessing:
    """Applies a user's function to each record of a request alone, as training did.

    Attributes:
        layers: The Keras layers that the function calls.
    """

    def __init__(self, function: Callable[..., Any], specs: Any) -> None:
        if not callable(function):
            raise TypeError(f"preprocess is {function!r}. Pass a function of one raw record.")
        row = [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in tf.nest.flatten(specs)]

        def one(row: list[tf.Tensor]) -> Any:
            result = call_on_record(function, tf.nest.pack_sequence_as(specs, row))
            return tf.nest.map_structure(_as_in_training, result)

        with noting_layers() as self.layers:
            try:
                self._one = tf.function(one, autograph=False).get_concrete_function(row)
            except tf.errors.OperatorNotAllowedInGraphError:
                self._one = tf.function(one).get_concrete_function(row)
        if _is_random(self._one):
            raise ValueError(
                "preprocess draws random numbers, so the same request would get different "
                "answers. Leave augmentation out of it, or call its layers with training=False."
            )

    def __call__(self, batch: Any) -> Any:
        spec = tf.nest.map_structure(
            lambda each: tf.TensorSpec(each.shape, each.dtype), self._one.structured_outputs
        )
        return tf.map_fn(self._one, tf.nest.flatten(batch), fn_output_signature=spec)


def _as_in_training(value: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    return tf.cast(tensor, keras.config.floatx()) if tensor.dtype == tf.float64 else tensor


def _is_random(function: Any) -> bool:
    # Keras's layers draw with stateless ops, from a seed that they advance.
    advances = any("seed_generator_state" in each.name for each in function.variables)
    return advances or randomness.has_random_ops(function)
