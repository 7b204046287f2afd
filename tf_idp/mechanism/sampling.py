"""Poisson sampling of record indices, and their places in a padded batch.

Claim: each record joins a batch independently, with its group's rate.

Argument: a binomial count followed by a uniform subset of that size is Poisson sampling. Groups
whose rates lie within a factor of two are drawn together at the highest of them, and each drawn
record is then kept with the ratio of its own rate to that one. The cost thus follows the batch, not
the number of records or groups, and all probabilities are float64.
"""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclasses.dataclass(frozen=True)
class Members:
    """Record indices sorted by group, and how many each group has. These are secret."""

    indices: Indices = dataclasses.field(repr=False)
    counts: Indices = dataclasses.field(repr=False)

    @classmethod
    def of(cls, group_of_record: NDArray[np.integer], groups: int) -> "Members":
        counts = np.bincount(group_of_record, minlength=groups)
        return cls(np.argsort(group_of_record, kind="stable"), counts)


def draw(
    members: Members, rates: NDArray[np.float64], rng: np.random.Generator
) -> tuple[Indices, Indices]:
    """One batch: the indices of its records, in rising order, and their groups."""
    starts = np.cumsum(members.counts) - members.counts
    octaves = np.frexp(rates)[1]
    records, groups = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for octave in np.unique(octaves[rates > 0]):
        pool = np.flatnonzero((octaves == octave) & (rates > 0))
        ends, top = np.cumsum(members.counts[pool]), rates[pool].max()
        drawn = rng.choice(ends[-1], rng.binomial(ends[-1], top), replace=False, shuffle=False)
        place = np.searchsorted(ends, drawn, side="right")
        group = pool[place]
        within = drawn - (ends[place] - members.counts[group])
        kept = rng.random(len(drawn)) < rates[group] / top
        records.append(members.indices[starts[group] + within][kept])
        groups.append(group[kept])
    indices = np.concatenate(records)
    order = np.argsort(indices)
    return indices[order], np.concatenate(groups)[order]


def usual_capacity(members: Members, rates: NDArray[np.float64]) -> int:
    """A padded size that holds all but about one batch in a thousand."""
    mean, variance = members.counts @ rates, members.counts @ (rates * (1 - rates))
    return max(1, min(math.ceil(mean + 3 * math.sqrt(variance)), int(members.counts.sum())))


def capacity_for(drawn: int, usual: int) -> int:
    """The padded size for a batch, from a short ladder, since each size is compiled once."""
    capacity = usual
    while capacity < drawn:
        capacity += max(16, capacity // 4, math.ceil(4 * math.sqrt(capacity)))
    return capacity


def physical_shape(capacity: int, most: int) -> tuple[int, int]:
    """The number and size of physical batches that cover `capacity` with the least padding."""
    pieces = math.ceil(capacity / most)
    size = math.ceil(capacity / pieces)
    return pieces, min(most, 8 * math.ceil(size / 8))


def seat(drawn: int, slots: int, rng: np.random.Generator) -> tuple[Indices, NDArray[np.bool_]]:
    """Gives the drawn records random slots. Returns each slot's record, and whether it counts.

    Kernels can round differently from slot to slot, which could reorder nearly equal losses. With
    random slots, an added record may be thought of as taking a free one, and no other record moves.
    Free slots repeat the first record, so that they hold valid input.
    """
    order = rng.permutation(slots)
    present = order < drawn
    return np.where(present, order, 0), present
