"""How large some values are, without any bounds: from a noisy histogram over powers of two."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from tf_idp.correction.outputs import Outputs
from tf_idp.correction.sums import NoisySums
from tf_idp.privacy.orders import Floats

_POWERS = np.arange(-24, 48)
# In standard deviations of its noise: a count that is no accident, and one that is none beside it.
SURE, _LIKELY = 5.0, 1.5
_TAIL = 3.5  # So many standard deviations of records lie beyond a histogram's edge.


class Extent(NamedTuple):
    """Of the sizes of some values. All are 0 if no bin stood out.

    Attributes:
        records: How many there are.
        typical: The size that a third of them exceed.
        edge: The size beyond which too few are left to be told from the noise.
    """

    records: float
    typical: float
    edge: float


def extent(outputs: Outputs, values: Floats, sums: NoisySums, share: float) -> Extent:
    """`values` has the axes of `outputs`. A record's one count is shared among its numbers."""
    places = np.clip(np.frexp(np.abs(values) + 1e-30)[1] - _POWERS[0], 0, len(_POWERS) - 1)
    rows = np.zeros((len(values), len(_POWERS)))
    parts = outputs.weights / (values.shape[1] * values.shape[2])
    np.add.at(rows, (np.arange(len(rows))[:, None, None], places), parts)
    counts, noise = sums(rows, share), sums.noise(share)
    counts *= ndimage.binary_propagation(counts > SURE * noise, mask=counts > _LIKELY * noise)
    if not counts.any():
        return Extent(0.0, 0.0, 0.0)
    # The last bins that were dropped are taken to hold as many as could go unseen.
    count, beyond = counts.sum(), np.cumsum(counts[::-1]) + _LIKELY * noise
    powers = _POWERS[::-1] - 1.0
    edge = np.interp(_TAIL * noise, beyond + 1e-9 * noise * np.arange(len(beyond)), powers)
    typical = np.interp(
        count / 3, beyond - _LIKELY * noise + 1e-9 * noise * np.arange(len(beyond)), powers
    )
    return Extent(float(count), 2.0**typical, 2.0 ** max(edge, typical))
