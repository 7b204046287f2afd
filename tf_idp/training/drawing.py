"""Makes one worker's `Batch` for any step of a plan."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_idp.mechanism import sampling, seating
from tf_idp.mechanism.columns import handed_over
from tf_idp.mechanism.noise import noise_source
from tf_idp.mechanism.randomness import Entropy, Purpose, Stream
from tf_idp.mechanism.sampling import Indices
from tf_idp.privacy.budgets import Group
from tf_idp.privacy.plan import Plan, expected_batch_size
from tf_idp.training import team
from tf_idp.training.batches import PoissonBatches
from tf_idp.training.examples import Example
from tf_idp.training.feed import Batch, Piece
from tf_idp.training.replicas import Replicas
from tf_idp.training.weighting import Weighting

_HELD_BYTES = 2**26  # Of a batch's examples. The rest are made when they are needed.


class Drawer:
    """`most` is the largest physical batch, and `numbers` how many are noised.

    Attributes:
        idle_step: A step whose budget goes elsewhere. All of its clip norms are 0.
    """

    idle_step: int | None = None

    def __init__(
        self,
        batches: PoissonBatches,
        weighting: Weighting,
        entropy: Entropy,
        replicas: Replicas,
        *,
        most: int,
        numbers: int,
        is_ranked: bool,
    ) -> None:
        plan, devices = batches.plan, len(replicas.devices)
        self._source, self._maker, self._people = batches._source, batches._maker, batches._people
        self._weighting, self._entropy, self._numbers = weighting, entropy, numbers
        self._members = team.own_share(replicas, batches._members, entropy)
        self._rates = [in_order(plan, phase.sample_rates) for phase in plan.phases]
        self._clip_norms = [in_order(plan, phase.clip_norms) for phase in plan.phases]
        self._phase_ends = np.cumsum([phase.steps for phase in plan.phases])
        if self._people is None:
            sizes = np.array([_roomy_size(g) for g in plan.groups.values()])
            own_rates = [each / replicas.workers for each in self._rates]
            capacity = max(sampling.usual_capacity(sizes, each) for each in own_rates)
            self._pieces, self.physical_size = seating.physical_shape(capacity, most, devices)
        else:
            expected = max(expected_batch_size(plan, phase) for phase in plan.phases)
            self.physical_size = seating.size_for_people(
                expected / (devices * replicas.workers), most
            )
        self._is_one_round = self._people is None and self._pieces == devices
        leaves = tf.nest.flatten(self._maker.spec)
        piece_bytes = self.physical_size * sum(
            s.shape.num_elements() * s.dtype.size for s in leaves
        )
        # INO's two passes must see the same augmentation, and `tf.random` cannot repeat its own.
        must_hold = is_ranked and not self._maker.is_repeatable
        self._held = math.inf if must_hold else max(devices, _HELD_BYTES // max(1, piece_bytes))

    def __call__(self, step: int) -> Batch:
        phase = int(np.searchsorted(self._phase_ends, step, side="right"))
        stream = self._entropy.stream(step, Purpose.SAMPLING)
        units, groups = sampling.draw(self._members, self._rates[phase], stream)
        if self._people is None:
            seats = seating.seat_records(len(units), self._pieces, self.physical_size, stream)
        else:
            counts = self._people.records.counts[units].astype(np.int64)
            seats = seating.seat_people(counts, self.physical_size, stream)
        clip_norms = self._clip_norms[phase][groups]
        if step == self.idle_step:
            clip_norms = np.zeros_like(clip_norms)
        # Free slots, of owner -1, repeat the last unit, so that they hold valid input.
        records = units[seats.owners] if len(units) else np.zeros_like(seats.owners)
        if self._people is not None and len(units):
            records = self._people.record_of(records, seats.offsets)
        seeds = [
            self._entropy.stream(step, purpose).words(*records.shape, 2)
            for purpose in (Purpose.AUGMENTATION, Purpose.DROPOUT)
        ]
        slots = records, *seeds, seats.shares, np.append(clip_norms, 0.0)[seats.owners]
        noise = noise_source(self._entropy.stream(step, Purpose.NOISE), self._numbers)
        makers = (functools.partial(self._piece, *each) for each in zip(*slots, strict=True))
        pieces = [make() if index < self._held else make for index, make in enumerate(makers)]
        with tf.device("CPU"):
            source = handed_over(noise, tf.int32)
        return Batch(step, phase, seats, pieces, self._is_one_round, clip_norms, source)

    def _piece(self, *slots: Any) -> Piece:
        with tf.device("CPU"):
            return self._fetched(*slots)

    def _fetched(self, records: Indices, augmentation: Any, *rest: Any) -> Piece:
        examples, emphasis = self.examples(records, augmentation)
        return Piece._make((examples, *map(tf.constant, rest), emphasis))

    def examples(self, records: Indices, seeds: Any) -> tuple[Example, tf.Tensor]:
        """The weighted examples of some records, and each one's emphasis."""
        if self._source.size:
            columns = self._source.tensors(self._source.fetch(records))
        else:
            specs = self._source.column_specs
            columns = tuple(tf.zeros([len(records), *each.shape], each.dtype) for each in specs)
        examples = self._maker.examples(columns, seeds, self._weighting.class_weight)
        return self._weighting.applied(examples)

    def sample(self, rates: Any, stream: Stream) -> tuple[Indices, Indices, Indices]:
        """By a rate for each group: the drawn records, the unit of each, and each unit's group."""
        units, groups = sampling.draw(self._members, rates, stream)
        if self._people is None:
            return units, np.arange(len(units)), groups
        counts = self._people.records.counts[units].astype(np.int64)
        owners = np.repeat(np.arange(len(units)), counts)
        offsets = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        return self._people.record_of(units[owners], offsets), owners, groups


def _roomy_size(group: Group) -> float:
    """Noisy counts may be too low, and an overflow costs a second physical batch."""
    return group.size * (1.0 if group.count is None else 1.2)


def in_order(plan: Plan, values: Mapping[Any, float]) -> Any:
    """One number for each group, in the plan's order."""
    return np.array([values[name] for name in plan.groups], np.float64)
