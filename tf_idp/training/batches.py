"""`PoissonBatches`: what `fit` takes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tf_idp.mechanism import sampling
from tf_idp.mechanism.datasets import BATCHED, UnfitDataError
from tf_idp.mechanism.membership import find_members
from tf_idp.mechanism.randomness import Entropy, Purpose
from tf_idp.mechanism.sources import open_source, refuse_misaligned
from tf_idp.privacy.plan import Plan
from tf_idp.training.examples import Example, ExampleMaker


class Batch(NamedTuple):
    """One padded batch. Each tensor but the first two has the axes [physical batch, slot, ...]."""

    step: tf.Tensor
    phase: tf.Tensor
    examples: Example
    present: tf.Tensor
    clip_norms: tf.Tensor


class PoissonBatches:
    """Training data from which `fit` draws each batch by Poisson sampling, at the plan's rates.

    It is no `tf.data.Dataset` and not iterable, so batches cannot be cached, reordered or reused.

    Args:
        data: A tuple `(x, y[, sample_weight])` of arrays or pandas objects, in which `x` and `y`
            may be nested; an unbatched `tf.data.Dataset`, which is read into memory once; or a
            random-access source such as `tfds.data_source` returns. Each record must occur once.
        plan: The optimizer's plan.
        membership: A function from one raw record to its group's name, or for indexable data a
            sequence of names. Optional with one group.
        transform: Turns one raw record into `(x, y[, sample_weight])` with TensorFlow ops or Keras
            layers. It runs each time the record is drawn, so it may augment.
    """

    def __init__(
        self,
        data: Any,
        plan: Plan,
        membership: Any = None,
        *,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(plan, Plan):
            raise TypeError(
                f"plan is a {type(plan).__name__}. Write PoissonBatches((x, y), plan, membership), "
                "with the plan from tf_idp.calibrate."
            )
        if isinstance(data, keras.utils.PyDataset):
            raise UnfitDataError(BATCHED)
        refuse_misaligned(data, membership)
        self._plan = plan
        self._source = open_source(data, sum(group.size for group in plan.groups.values()))
        self._maker = ExampleMaker(self._source, transform)
        self._maker.refuse_shared_state()
        self._members = find_members(self._source, plan.groups, membership)
        self._rates = [_in_order(plan, phase.sample_rates) for phase in plan.phases]
        self._clip_norms = [_in_order(plan, phase.clip_norms) for phase in plan.phases]
        self._phase_ends = np.cumsum([phase.steps for phase in plan.phases])
        self._capacity = max(sampling.usual_capacity(self._members, r) for r in self._rates)

    @property
    def plan(self) -> Plan:
        """The plan whose rates are used."""
        return self._plan

    def __repr__(self) -> str:
        return f"PoissonBatches(groups={list(self._plan.groups)}, steps={self._plan.steps})"

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "PoissonBatches cannot be iterated, since which records were drawn must stay secret. "
            "Pass it to fit on a model compiled with a tf_idp optimizer, or to make_train_step."
        )

    def _stream(
        self,
        first_step: int,
        entropy: Entropy,
        physical_size: int,
        class_weight: Mapping[int, float] | None,
    ) -> Iterator[Batch]:
        """The batches of the plan's remaining steps, prepared ahead of their use."""

        number = tf.TensorSpec([], tf.int64)
        layout = [tf.TensorSpec([None, None], dtype) for dtype in (tf.int64, tf.bool, tf.float64)]
        specs = [number, tf.TensorSpec([None, 2], tf.int32), *layout, *self._source.batch_specs]

        # `Dataset.from_generator` would do, but it retunes the whole process's memory allocator.
        @tf.autograph.experimental.do_not_convert
        def batch_for(step: tf.Tensor) -> Batch:
            drawn = tf.numpy_function(
                lambda step: self._draw(int(step), entropy, physical_size),
                [step],
                [spec.dtype for spec in specs],
            )
            phase, seeds, slots, present, clip_norms, *columns = (
                tf.ensure_shape(each, spec.shape) for each, spec in zip(drawn, specs, strict=True)
            )
            examples = self._maker.examples(columns, seeds, class_weight)
            padded = tf.nest.map_structure(lambda values: tf.gather(values, slots), examples)
            return Batch(step, phase, padded, present, clip_norms)

        return iter(tf.data.Dataset.range(first_step, self._plan.steps).map(batch_for).prefetch(1))

    def _draw(self, step: int, entropy: Entropy, physical_size: int) -> list[Any]:
        phase = np.searchsorted(self._phase_ends, step, side="right")
        rng = entropy.generator(step, Purpose.SAMPLING)
        records, groups = sampling.draw(self._members, self._rates[phase], rng)
        capacity = sampling.capacity_for(len(records), self._capacity)
        shape = sampling.physical_shape(capacity, physical_size)
        slots, present = sampling.seat(len(records), shape[0] * shape[1], rng)
        norms = np.where(present, np.append(self._clip_norms[phase][groups], 0)[slots], 0)
        columns = self._source.fetch(records) if len(records) else self._filler()
        seeds = entropy.seeds(step, Purpose.AUGMENTATION, len(columns[0]))
        layout = (each.reshape(shape) for each in (slots, present, norms))
        return [np.int64(phase), seeds, *layout, *columns]

    def _filler(self) -> list[Any]:
        """Something for the slots of an empty batch to hold."""
        if self._source.size:
            return self._source.fetch(np.zeros(1, np.int64))
        return [
            tf.zeros([1, *spec.shape], spec.dtype).numpy() for spec in self._source.column_specs
        ]


def _in_order(plan: Plan, values: Mapping[Any, float]) -> Any:
    return np.array([values[name] for name in plan.groups], np.float64)
