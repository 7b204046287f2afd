"""The places of a drawn batch in physical batches of one fixed size.

Kernels can round differently by the size of a batch and from slot to slot, which could reorder
nearly equal losses. So the size follows from public numbers alone, and seats are random: an added
unit may be thought of as taking a free one, and no other moves.
A batch is never cut: one that is larger than usual gets more physical batches.
"""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from tf_idp.mechanism.randomness import Stream
from tf_idp.mechanism.sampling import Indices

_LEAST_FOR_PEOPLE = 64


@dataclasses.dataclass(frozen=True, repr=False)
class Seating:
    """Where the drawn units sit. A unit is a record, or a person with all their records.

    Attributes:
        owners: [physical batch, slot]: the slot's unit, by its place among the drawn; -1 if free.
        offsets: Which of that unit's records the slot holds. Padding repeats the first.
        shares: The record's share in its unit's mean; 0 for padding and free slots.
        widths: For each physical batch, how many slots in a row a unit takes. A unit that is wider
            than a physical batch takes several whole ones in a row.
    """

    owners: Indices
    offsets: Indices
    shares: NDArray[np.float64]
    widths: Indices


def physical_shape(capacity: int, most: int, devices: int = 1) -> tuple[int, int]:
    """The number and size of physical batches that cover `capacity` with the least padding."""
    pieces = devices * math.ceil(capacity / (most * devices))
    size = math.ceil(capacity / pieces)
    return pieces, min(most, 8 * math.ceil(size / 8))


def size_for_people(expected: float, most: int) -> int:
    """A power of two, small enough that each width's last, half empty batch costs little."""
    return 1 << (min(most, max(_LEAST_FOR_PEOPLE, int(expected / 4))).bit_length() - 1)


def seat_records(drawn: int, pieces: int, size: int, stream: Stream) -> Seating:
    pieces = max(pieces, math.ceil(drawn / size))
    owners = _seats(np.arange(drawn), pieces * size, stream).reshape(pieces, size)
    return Seating(
        owners, np.zeros_like(owners), np.where(owners >= 0, 1.0, 0.0), np.ones(pieces, np.int64)
    )


def seat_people(counts: Indices, size: int, stream: Stream) -> Seating:
    """Pads each person's `counts` records to a power of two, and seats equal widths together."""
    if not len(counts):
        return seat_records(0, 1, size, stream)
    widths = np.where(counts > size, -(-counts // size) * size, 1 << np.frexp(counts - 1)[1])
    owners, offsets, piece_widths = [], [], []
    for width in np.unique(widths):
        people, in_piece = np.flatnonzero(widths == width), max(1, size // width)
        seats = _seats(people, in_piece * math.ceil(len(people) / in_piece), stream)
        owners.append(np.repeat(seats, width))
        offsets.append(np.tile(np.arange(width), len(seats)))
        piece_widths += [width] * (len(seats) * width // size)
    owner, offset = (np.concatenate(each).reshape(-1, size) for each in (owners, offsets))
    is_real = (owner >= 0) & (offset < counts[owner])
    return Seating(owner, offset * is_real, is_real / counts[owner], np.array(piece_widths))


def _seats(units: Indices, seats: int, stream: Stream) -> Indices:
    return np.append(units, np.full(seats - len(units), -1))[np.argsort(stream.uniform(seats))]
