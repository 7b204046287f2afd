"""Turns a share of what a ledger has left into noise for each group."""

import math
from collections.abc import Mapping

import numpy as np

from tf_idp.privacy import arguments
from tf_idp.privacy.budgets import Group, Name
from tf_idp.privacy.ledger import Ledger, checked_ledger
from tf_idp.privacy.targets import Target, targets_of


def affordable(ledger: Ledger, share: float) -> dict[Name, Target]:
    """For each group with something left, the divergence that `share` of it comes to."""
    share = arguments.number("share", share, "a number above 0, up to 1", lambda v: 0 < v <= 1)
    if not checked_ledger(ledger).groups:
        raise ValueError("This ledger has no budgets yet. Make it with groups= and delta=.")
    targets = targets_of(ledger.groups, 0.0, "rdp", ledger._allowances())
    # The margin keeps a share of 1 within the budget after rounding.
    return {t.name: t._replace(divergence=t.divergence * share * (1 - 1e-9)) for t in targets}


def multipliers(groups: Mapping[Name, Group], targets: Mapping[Name, Target]) -> dict[Name, float]:
    """The least Gaussian noise that meets each target, and infinite noise for the other groups.

    A group that asks for no protection gets the least of the others', and at most 1.
    """
    found = {
        name: math.sqrt(target.order / (2 * target.divergence))
        for name, target in targets.items()
        if target.order
    }
    least = min([1.0, *found.values()])
    return {name: found.get(name, least) if name in targets else math.inf for name in groups}


def pooled(
    groups: Mapping[Name, Group], least: Mapping[Name, float]
) -> tuple[float, dict[Name, float]]:
    """One noise multiplier for a sum over all groups, and the multiplier that each then meets.

    It is the median member's. A stricter group's terms are scaled down by the quotient of the two.
    """
    ranked = sorted((least[name], g.size) for name, g in groups.items() if least[name] < math.inf)
    sizes = np.cumsum([size for _, size in ranked])
    common = ranked[int(np.searchsorted(sizes, sizes[-1] / 2))][0]
    return common, {name: max(common, each) for name, each in least.items()}
