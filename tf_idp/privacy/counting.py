"""Group sizes that may be published: counts with noise, then tidied.

Claim: `noisy_sizes` is (epsilons[i], 0)-DP for adding or removing one member of group i.

Argument: the member changes count i by 1 and no other, and discrete Laplace noise then changes the
chance of any result by a factor of at most exp(epsilons[i]). Every group is noised, the empty ones
too. All that follows, `pooled` included, reads only the noisy counts.
"""

import math

import numpy as np
from numpy.typing import NDArray

from tf_idp.privacy.laplace import discrete_laplace
from tf_idp.privacy.orders import Floats

_POOL_LENGTHS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)


def noisy_sizes(counts: NDArray[np.int64], epsilons: Floats, *, sparse: bool) -> list[int]:
    """Sizes of 1 or more. With `sparse`, most groups may be empty, and neighbours are alike."""
    pairs = zip(counts.tolist(), epsilons.tolist(), strict=True)
    noisy = np.array([count + discrete_laplace(epsilon) for count, epsilon in pairs], np.float64)
    return [max(1, round(size)) for size in (pooled(noisy, 1 / epsilons) if sparse else noisy)]


def pooled(noisy: Floats, scales: Floats) -> Floats:
    """Keeps the counts that stand out from their noise, alone or pooled with their neighbours.

    Merely cutting off negative counts would invent some 100,000 people in the strict, empty groups.
    """
    sizes, is_open = np.zeros(len(noisy)), np.ones(len(noisy), bool)
    for length in _POOL_LENGTHS:
        for start in reversed(range(len(noisy))):  # From the relaxed end, where noise is least.
            pool = start + np.flatnonzero(is_open[start : start + length])
            if len(pool) and noisy[pool].sum() > least_visible(scales[pool]):
                sizes[pool], is_open[pool] = noisy[pool].mean(), False
    return sizes


def least_visible(scales: Floats) -> float:
    """What a sum of Laplace noises of these scales exceeds less than once in a million draws."""
    return 4.75 * math.sqrt(2 * float(scales @ scales)) + 7 * float(scales.max())
