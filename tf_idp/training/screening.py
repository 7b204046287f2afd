"""Reads the records before the first step, and refuses those that would train nothing.

The mechanism treats a record with a non-finite loss or gradient as absent, so the guarantee does
not rest on this. Like any error, a refusal depends on the data. It names inputs and columns, but no
value, row, count or group.
"""

import dataclasses
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_idp.privacy.errors import PrivacyError
from tf_idp.training import team
from tf_idp.training.batches import PoissonBatches
from tf_idp.training.examples import Example
from tf_idp.training.fitness import Fitness, rows_of
from tf_idp.training.redaction import without_values
from tf_idp.training.replicas import Replicas
from tf_idp.training.suspects import problems, suspect_rows

_CHUNK_BYTES, _CHUNK_RECORDS, _TEXT_BYTES = 2**24, 2**14, 2**15


class UnfitRecordsError(PrivacyError):
    """Some records would add nothing to training. That it was raised is as secret as the data."""


@dataclasses.dataclass(frozen=True, repr=False)
class Screening:
    """What a scan that refused nothing has seen. It is as secret as the data.

    Attributes:
        largest_weight: The largest sample weight, without `class_weight`; 1 if there are none.
        has_suspects: Whether some records passed only by what this model makes of them.
    """

    largest_weight: float = 1.0
    has_suspects: bool = False


@dataclasses.dataclass
class _Passed:
    """The scans of one `PoissonBatches`. One without suspects holds for all models alike."""

    by_limits: dict[Any, Screening] = dataclasses.field(default_factory=dict)
    by_model: weakref.WeakKeyDictionary[Fitness, Screening] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )


_PASSED: weakref.WeakKeyDictionary[PoissonBatches, _Passed] = weakref.WeakKeyDictionary()


def screen(
    batches: PoissonBatches,
    fitness: Fitness,
    class_weight: Mapping[int, float] | None,
    replicas: Replicas,
) -> Screening:
    """Scans the records, unless they have passed already. All workers must call it together.

    A plan that protects nobody has no budget to waste, so nothing of it is refused.

    Raises:
        UnfitRecordsError: A record has a number or a class id that the model cannot take, has a
            sample weight that is negative or not finite, or makes the transform fail.
    """
    passed = _PASSED.setdefault(batches, _Passed())
    found = passed.by_limits.get(fitness.limits) or passed.by_model.get(fitness)
    try:
        found = found or replicas.outside_scope(lambda: _scan(batches, fitness, class_weight))
    except tf.errors.InvalidArgumentError as error:
        raise UnfitRecordsError(without_values(error).message) from None
    finally:
        # A random transform may fail on one worker alone, for which the others would wait for ever.
        has_failed = team.anyone(replicas, found is None)
    if has_failed:
        raise UnfitRecordsError("Another worker refused the records. Its error names the remedy.")
    if found.has_suspects:
        passed.by_model[fitness] = found
    else:
        passed.by_limits[fitness.limits] = found
    return found


def _scan(
    batches: PoissonBatches, fitness: Fitness, class_weight: Mapping[int, float] | None
) -> Screening:
    is_open = all(group.epsilon == math.inf for group in batches.plan.groups.values())
    has_weights = bool(tf.nest.flatten(batches._maker.spec[2:]))
    if is_open and not has_weights:
        return Screening()
    largest, has_suspects = 0.0 if has_weights else 1.0, False
    for examples in _examples(batches, class_weight):
        weights = [each.numpy() for each in tf.nest.flatten(examples[2:])] if has_weights else []
        largest = max([largest, *(float(each.max(initial=0)) for each in weights)])
        if is_open:
            continue
        if not all(np.all((each >= 0) & (each < math.inf)) for each in weights):
            raise UnfitRecordsError(
                "Some sample weights are negative, missing or infinite. Give each record a finite "
                "weight of at least 0."
            )
        if fitness.limits.is_binary:
            _refuse_other_than_risks(examples[1], weights)
        suspects = suspect_rows(examples, fitness.limits)
        has_suspects |= bool(len(suspects))
        if len(unfit := fitness.unfit(examples, suspects)):
            lines = "".join(f"\n- {each}" for each in problems(rows_of(examples, unfit), fitness))
            raise UnfitRecordsError(
                "Some records have no finite loss or gradient, so they would train nothing while "
                f"their budget is spent. The first ones found show this:{lines}"
            )
    return Screening(largest, has_suspects)


def _refuse_other_than_risks(labels: Any, weights: Sequence[NDArray[Any]]) -> None:
    """Only for one label a record, since a sequence may have any number where it is masked."""
    if not tf.is_tensor(labels) or labels.shape[1:].num_elements() != 1:
        return
    values = np.ravel(tf.cast(labels, tf.float64))
    is_outside = np.isfinite(values) & ((values < 0) | (values > 1))
    if np.any(is_outside & (np.ravel(weights[0]) > 0 if weights else True)):
        raise UnfitRecordsError(
            "Some labels are outside 0 to 1, which the binary cross-entropy cannot learn. Code the "
            "outcome as 0 and 1."
        )


def _examples(
    batches: PoissonBatches, class_weight: Mapping[int, float] | None
) -> Iterator[Example]:
    """Those of all records that the plan may draw, a bounded number of bytes at a time."""
    source, maker, rng = batches._source, batches._maker, np.random.default_rng()
    specs = [*source.column_specs, *tf.nest.flatten(maker.spec)]
    record_bytes = sum(
        each.shape.num_elements() * (_TEXT_BYTES if each.dtype == tf.string else each.dtype.size)
        for each in specs
    )
    size = min(_CHUNK_RECORDS, 1 + _CHUNK_BYTES // (1 + record_bytes))
    is_drawn, start = _may_be_drawn(batches), 0
    for columns in source.chunks("Checking the records", size):
        kept = is_drawn[start : (start := start + size)]
        if kept.any():
            columns = columns if kept.all() else [each[kept] for each in columns]
            with tf.device("CPU"):
                seeds = tf.constant(rng.integers(0, 2**31, (kept.sum(), 2), np.int32))
                examples = maker.examples(source.tensors(columns), seeds, class_weight)
            yield examples


def _may_be_drawn(batches: PoissonBatches) -> NDArray[np.bool_]:
    """For each record, whether its group is sampled at all. Those left out must decide nothing."""
    plan = batches.plan
    flags = np.array([any(p.sample_rates[name] for p in plan.phases) for name in plan.groups])
    if plan.correction:
        flags |= [plan.correction.clip_norms[name] > 0 for name in plan.groups]
    if flags.all():
        return np.broadcast_to(True, batches._source.size)
    for table in batches._members, *([batches._people.records] if batches._people else []):
        of_members = np.repeat(flags, table.counts)
        flags = np.empty_like(of_members)
        flags[table.indices] = of_members
    return flags
