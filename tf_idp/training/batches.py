"""`PoissonBatches`: what `fit` takes."""

import hashlib
import os
from collections.abc import Callable
from typing import Any, NoReturn

import keras

from tf_idp.mechanism.datasets import BATCHED, UnfitDataError
from tf_idp.mechanism.membership import find_members
from tf_idp.mechanism.people import People, find_people
from tf_idp.mechanism.sources import open_source, refuse_misaligned
from tf_idp.privacy import arguments
from tf_idp.privacy.plan import Plan
from tf_idp.training.examples import ExampleMaker


class PoissonBatches:
    """Training data from which `fit` draws each batch by Poisson sampling, at the plan's rates.

    It is no `tf.data.Dataset` and not iterable, so batches cannot be cached, reordered or reused.

    Args:
        data: A tuple `(x, y[, sample_weight])` of arrays or pandas objects, in which `x` and `y`
            may be nested or memory-mapped; an unbatched `tf.data.Dataset`, which is read once; or a
            random-access source such as `tfds.data_source` returns. Each record must occur once.
        plan: The optimizer's plan.
        membership: A function from one raw record to its group's name, or for indexable data a
            sequence of names. Optional with one group.
        transform: Turns one raw record into `(x, y[, sample_weight])` with TensorFlow ops or Keras
            layers. It runs each time the record is drawn, so it may augment.
        units: Whose each record is, where a person has several: ids, given like `membership`. The
            guarantee is then for people, and the plan's sizes and batch size count people.
        spool_dir: A folder in which a `tf.data.Dataset` is held, in place of memory. Its files
            have no names, so they are gone when the process ends.
        max_sample_weight: A public bound on the sample weights. A record counts for its weight over
            this bound, so choose it tight, but without looking at the data. For a plan with a
            correction, as the default method's are, it is 1 unless you say otherwise.
    """

    def __init__(
        self,
        data: Any,
        plan: Plan,
        membership: Any = None,
        *,
        transform: Callable[..., Any] | None = None,
        units: Any = None,
        spool_dir: str | os.PathLike[str] | None = None,
        max_sample_weight: float | None = None,
    ) -> None:
        if not isinstance(plan, Plan):
            raise TypeError(
                f"plan is a {type(plan).__name__}. Write PoissonBatches((x, y), plan, membership), "
                "with the plan from tf_idp.calibrate."
            )
        if isinstance(data, keras.utils.PyDataset):
            raise UnfitDataError(BATCHED)
        refuse_misaligned(data, membership, units)
        self._plan, self._unit = plan, "record" if units is None else "person"
        if max_sample_weight is not None:
            max_sample_weight = arguments.positive("max_sample_weight", max_sample_weight)
        self._max_sample_weight = max_sample_weight
        declared = sum(group.size for group in plan.groups.values())
        self._source = open_source(data, declared, spool_dir, by_person=units is not None)
        self._maker = ExampleMaker(self._source, transform)
        self._maker.refuse_shared_state()
        self._people: People | None = None
        if units is None:
            self._members = find_members(self._source, plan.groups, membership)
        else:
            found = find_people(self._source, plan.groups, membership, units, plan.delta)
            self._members, self._people = found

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

    def _digest(self) -> bytes:
        """Of the records, their order, their groups and their people. It is secret."""
        tables = [self._members, *([self._people.records] if self._people else [])]
        arrays = (array for table in tables for array in (table.indices, table.counts))
        return self._source.digest() + b"".join(
            hashlib.sha256(each.data).digest() for each in arrays
        )
