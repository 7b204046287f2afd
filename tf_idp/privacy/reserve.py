"""Sets a part of each budget aside for the correction of a model's outputs.

The constants decide only model quality: the steps are calibrated to what the correction leaves, and
`Plan` checks the sum.
"""

import dataclasses
import math

import numpy as np

from tf_idp.privacy.orders import Floats, GaussianSteps
from tf_idp.privacy.plan import Correction
from tf_idp.privacy.published import Request
from tf_idp.privacy.solving import least_multipliers

DEFAULT_SHARE = 0.1

# Only the tail of a cost makes use of a clip norm above 1, and this covers most of it.
_MOST_CLIP = 4.0
# How far a group's mean risk is taken to lie from the others', when it is left out of the mean.
_GROUP_GAP = 0.25


def reserve(request: Request, share: float) -> tuple[Correction, Request]:
    """A correction that takes at most `share` of each group's μ², and the request for the rest."""
    renyi = [target._replace(accountant="rdp") for target in request.targets]
    whole = least_multipliers(renyi, lambda _, sigma: [GaussianSteps(1.0, sigma, 1)])
    least = whole / math.sqrt(share)
    noise_std = _best_noise(least, request.shares, request.batch_size / request.rate)
    clips = np.minimum(noise_std / least, _MOST_CLIP).tolist()
    pairs = list(zip(request.targets, clips, strict=True))
    targets = [t._replace(reserved=(GaussianSteps(1.0, noise_std / c, 1),)) for t, c in pairs]
    correction = Correction(noise_std, {target.name: clip for target, clip in pairs})
    return correction, dataclasses.replace(request, targets=tuple(targets))


def _best_noise(least: Floats, shares: Floats, size: float) -> float:
    """The group's multiplier at which a mean over `size` records has the least expected error.

    All who can afford it count alike, and stricter groups for less. It is the strictest group's,
    unless that group is so small and so strict that its noise would cost more than its absence.
    """
    rising = np.argsort(least)
    least, shares = least[rising], shares[rising]
    stricter = np.append(np.cumsum((shares / least)[::-1])[-2::-1], 0)
    counted = np.cumsum(shares) + least * stricter
    return float(least[np.argmin(np.hypot(_GROUP_GAP * (1 - counted), least / (size * counted)))])
