"""The Keras scope in which one record is processed."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf


class RecordScope(keras.StatelessScope):
    """Gives random layers this record's secret seed, and keeps all writes away from the variables.

    Attributes:
        written: The variables that were assigned to, by `id`.
    """

    def __init__(self, seed: tf.Tensor, values: Iterable[tuple[Any, tf.Tensor]] = ()) -> None:
        super().__init__(list(values), collect_losses=True, initialize_variables=False)
        self.written: dict[int, Any] = {}
        self._seed, self._draws = seed, 0

    def get_current_value(self, variable: Any) -> Any:
        if not _is_generator_state(variable):
            return super().get_current_value(variable)
        # Each read gets a seed of its own. Keras's generators, the global one included, keep their
        # public state, which never learns the secret and so is harmless to save.
        self._draws += 1
        return tf.cast(self._seed + tf.constant([self._draws, 0]), variable.dtype)

    def add_update(self, update: tuple[Any, Any]) -> None:
        if not _is_generator_state(update[0]):
            self.written[id(update[0])] = update[0]
            super().add_update(update)


def _is_generator_state(variable: Any) -> bool:
    return variable.name == "seed_generator_state"
