"""The devices and workers of a `tf.distribute` strategy.

The strategy holds the variables and carries the sums. The model itself is traced and run outside
its scope, on each device's own copy of the weights: inside, Keras divides some kinds of loss by the
number of replicas and not others, which would change what is clipped and ranked.
"""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_idp.privacy.errors import PrivacyError

_SUPPORTED = (
    tf.distribute.OneDeviceStrategy,
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
)
_Result = TypeVar("_Result")


class Replicas:
    """One device, without a strategy.

    Attributes:
        devices: This worker's; `None` leaves the choice to TensorFlow.
        worker: This worker's number. The chief is 0.
    """

    devices: Sequence[str | None] = (None,)
    worker, workers = 0, 1

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Where variables are made."""
        return contextlib.nullcontext()

    def outside_scope(self, action: Callable[[], _Result]) -> _Result:
        return action()

    def each(self, work: Callable[..., _Result], *arguments: Sequence[Any]) -> list[_Result]:
        """Runs `work` on each device, with that device's arguments."""
        return list(map(work, *arguments))

    def gathered(self, table: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        """Each worker's table of two columns."""
        return [table]

    def summed(self, totals: Sequence[list[tf.Tensor]]) -> list[tf.Tensor]:
        """The total over all devices of all workers, from this worker's."""
        return totals[0]

    def apply_once(self, apply: Callable[[Any], None], gradients: list[tf.Tensor]) -> None:
        apply(gradients)

    def copy_from_chief(self, variables: Sequence[Any]) -> None:
        """Gives all workers the chief's values."""


class Mirrored(Replicas):
    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self.devices = strategy.extended.worker_devices
        self.workers = strategy.num_replicas_in_sync // len(self.devices)
        numbers = self._spread(lambda context: context.replica_id_in_sync_group)
        self.worker = int(strategy.experimental_local_results(numbers)[0]) // len(self.devices)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return self._strategy.scope()

    def outside_scope(self, action: Callable[[], _Result]) -> _Result:
        if not tf.distribute.has_strategy():
            return action()
        with concurrent.futures.ThreadPoolExecutor(1) as thread:  # A scope belongs to its thread.
            return thread.submit(action).result()

    def each(self, work: Callable[..., _Result], *arguments: Sequence[Any]) -> list[_Result]:
        def on_device(device: str, *own: Any) -> _Result:
            with tf.device(device):
                return work(*own)

        with concurrent.futures.ThreadPoolExecutor(len(self.devices), "tf_idp-replica") as threads:
            return list(threads.map(on_device, self.devices, *arguments))

    def gathered(self, table: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        if self.workers == 1:
            return [table]
        rows = self._gather(tf.constant(np.insert(table, 0, self.worker, axis=1))).numpy()
        return [rows[rows[:, 0] == worker, 1:] for worker in range(self.workers)]

    def summed(self, totals: Sequence[list[tf.Tensor]]) -> list[tf.Tensor]:
        own = self._spread(lambda c: totals[c.replica_id_in_sync_group % len(self.devices)])
        pairs = [(each, self.devices[0]) for each in own]
        reduced = self._strategy.extended.batch_reduce_to("SUM", pairs)
        return [self._strategy.experimental_local_results(each)[0] for each in reduced]

    def apply_once(self, apply: Callable[[Any], None], gradients: list[tf.Tensor]) -> None:
        """Keras adds up the replicas' gradients, so all but the chief's first give zeros.

        The other workers' noise is thus never used, and Keras's own clipping sees the whole.
        """
        placed = tf.autograph.experimental.do_not_convert(lambda g: apply([*map(tf.identity, g)]))
        self._strategy.run(placed, (self._from_chief(gradients),))

    def copy_from_chief(self, variables: Sequence[Any]) -> None:
        if self.workers > 1:
            values = self._from_chief([tf.convert_to_tensor(v) for v in variables])
            for variable, value in zip(variables, values, strict=True):
                variable.assign(self._strategy.reduce("SUM", value, axis=None))

    def _from_chief(self, values: list[tf.Tensor]) -> Any:
        return self._spread(
            lambda c: [tf.zeros_like(v) if c.replica_id_in_sync_group else v for v in values]
        )

    def _spread(self, value_for: Callable[[Any], Any]) -> Any:
        return self._strategy.experimental_distribute_values_from_function(value_for)

    @functools.cached_property
    def _gather(self) -> Any:
        def gather(rows: tf.Tensor) -> tf.Tensor:
            filler = tf.constant([[-1, 0, 0]], tf.float64)  # No replica may bring nothing.
            filled, local = tf.concat([filler, rows], axis=0), len(self.devices)
            own = self._spread(lambda c: filler if c.replica_id_in_sync_group % local else filled)
            return self._strategy.gather(own, axis=0)

        spec = tf.TensorSpec([None, 3], tf.float64)
        return tf.function(gather, autograph=False).get_concrete_function(spec)


def replicas_of(model: keras.Model) -> Replicas:
    strategy = model.distribute_strategy
    if strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy():
        return Replicas()
    if not isinstance(strategy, _SUPPORTED):
        raise PrivacyError(
            f"{type(strategy).__name__} cannot rank and noise one batch over all its replicas. "
            "Use MirroredStrategy or MultiWorkerMirroredStrategy."
        )
    if model.optimizer.gradient_accumulation_steps:
        raise ValueError(
            "Keras cannot accumulate gradients under a strategy. Plan a larger batch_size, which "
            "also needs less noise, and pass physical_batch_size= to the optimizer."
        )
    variables = [*model.trainable_weights, model.optimizer.variables[0]]
    is_in_scope = all(strategy.extended.variable_created_in_scope(v.value) for v in variables)
    if not (is_in_scope or isinstance(strategy, tf.distribute.OneDeviceStrategy)):
        raise ValueError(
            "The model or its optimizer was made outside the strategy. Make both, and compile, "
            "inside `with strategy.scope():`."
        )
    return Mirrored(strategy)
