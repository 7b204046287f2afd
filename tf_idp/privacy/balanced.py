"""The default method: spend the relaxed groups' surplus early, then even out the influence.

Claim: a balanced plan gives each group its own (ε, δ).

Argument: both phases are computed before training from budgets, declared sizes and the arguments of
`calibrate`, which are all public. In each phase a group meets a Poisson-sampled Gaussian mechanism
with multiplier noise_std / its clip norm, and the accountant composes the phases. The late
multipliers are chosen first, none below what the group could afford for the whole run. The early
ones are then solved for, so that the sum just meets each budget, and `Plan` checks that sum again.
The constants below decide only model quality: any values would keep the guarantee.
"""

import numpy as np

from tf_idp.privacy.orders import Floats, GaussianSteps
from tf_idp.privacy.plan import Phase
from tf_idp.privacy.published import Request, uniform
from tf_idp.privacy.solving import MANY_GROUPS, least_multipliers

DEFAULT_BALANCE = 0.5

_LATE_SHARES = (0.25, 0.25, 0.4)  # Of the steps, at balance 0, 0.5 and 1.
_EARLY_CLIP_POWER, _MOST_EARLY_CLIP, _MOST_AVERAGED_EARLY_CLIP = 1.25, 2.5, 3.2
_LATE_CLIP_CUT = 0.75
_MOST_HANDICAP = 0.55
_STRICT_SHARE = 0.1


def balanced(request: Request, balance: float, *, is_corrected: bool) -> list[Phase]:
    needed = request.multipliers()
    # How much more influence than the strictest group each could have, and the mean of that.
    strictest = _strictest(needed, request.shares)
    surplus = np.maximum(strictest / needed, 1)
    mean_surplus = float(request.shares @ surplus)
    if needed.max() == needed.min():
        return [uniform(request)]

    # The early phase leaves the model leaning towards the relaxed groups. A correction removes what
    # equal influence leaves of that, and its averaging settles the model. Without one, they get
    # less than the strictest group, in step with the lean, and the late steps are shorter.
    tilt = 0.0 if is_corrected else max(0.0, 1 - 1 / mean_surplus)
    evened = 1 - min(tilt, _MOST_HANDICAP) * (1 - 1 / surplus)
    evenness = min(1.0, 2 * balance)
    late = np.maximum(strictest, needed) / (surplus ** (1 - evenness) * evened**evenness)
    late_steps = round(request.steps * float(np.interp(balance, (0, 0.5, 1), _LATE_SHARES)))
    early_steps = request.steps - late_steps

    def schedule(index: int, sigma: float) -> list[GaussianSteps]:
        runs = (sigma, early_steps), (float(late[index]), late_steps)
        return [GaussianSteps(request.rate, *run) for run in runs if run[1]]

    early = least_multipliers(request.targets, schedule)

    # Less noise for the same signal allows longer steps early, and averaging longer ones still.
    most = _MOST_AVERAGED_EARLY_CLIP if is_corrected else _MOST_EARLY_CLIP
    early_clip = min(most, mean_surplus**_EARLY_CLIP_POWER)
    phases = (early_steps, early, early_clip), (late_steps, late, 1 - _LATE_CLIP_CUT * tilt)
    return [_phase(request, *phase) for phase in phases if phase[0]]


def _strictest(needed: Floats, shares: Floats) -> float:
    """The multiplier at which influence is evened out.

    Among many budgets the very strictest is an outlier, and evening out at it would leave the late
    phase nothing but noise. Groups beyond this multiplier keep their own throughout.
    """
    if len(needed) <= MANY_GROUPS:
        return needed[shares > 0].max()
    falling = np.argsort(-needed)
    return needed[falling[np.searchsorted(np.cumsum(shares[falling]), _STRICT_SHARE)]]


def _phase(request: Request, steps: int, multipliers: Floats, clip_factor: float) -> Phase:
    """A Scale phase, whose mean clip norm is `clip_factor` times the requested one."""
    noise_std = clip_factor * request.clip / np.sum(request.shares / multipliers)
    return request.phase(steps, noise_std, request.rate, noise_std / multipliers)
