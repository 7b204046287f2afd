"""Finds the plan that each trial of a search can afford."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from tf_idp.privacy.allowance import Allowance
from tf_idp.privacy.budgets import Name, listed, looks_empty
from tf_idp.privacy.calibration import calibrate
from tf_idp.privacy.errors import BudgetExhaustedError, PrivacyWarning
from tf_idp.privacy.events import Search, search_divergence
from tf_idp.privacy.ledger import Ledger
from tf_idp.privacy.orders import GaussianSteps, epsilon_at
from tf_idp.privacy.targets import Target
from tf_idp.workflows import shares

_SCORE_SHARE = 0.15  # Of a trial's divergence, where it is scored on the private data.


class _Caps(NamedTuple):
    """Stands in for a ledger that has just so much divergence left for each group."""

    lifetime: Mapping[Name, Allowance]
    left: Mapping[Name, float]

    def _allowances(self) -> dict[Name, Allowance]:
        return {
            name: each._replace(
                spent=0.0, epsilon=float(epsilon_at(each.order, self.left.get(name, 0), each.delta))
            )
            for name, each in self.lifetime.items()
        }


def plan_search(
    ledger: Ledger, share: float, mean: float, unit: str, *, is_scored: bool, **options: Any
) -> Search:
    """A search that costs each group at most `share` of what it has left.

    The first guess is what a plain Gaussian mechanism could afford. Sampled steps cost about the
    same, and a group for which they cost more gets less on the next attempt.
    """
    targets, groups = shares.affordable(ledger, share), ledger.groups
    lifetime = ledger._allowances()
    caps = {name: cap for name, target in targets.items() if (cap := _gaussian_cap(target, mean))}
    delta = max(group.delta or 0.0 for group in groups.values())
    for _ in range(12):
        training = {name: cap * (1 - _SCORE_SHARE * is_scored) for name, cap in caps.items()}
        after: Any = _Caps(lifetime, training)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The ledger has no budget left", PrivacyWarning)
                plan = calibrate(groups, delta=delta, after=after, **options)
        except BudgetExhaustedError:
            break
        scoring = {n: targets[n]._replace(divergence=cap * _SCORE_SHARE) for n, cap in caps.items()}
        noise = shares.pooled(groups, shares.multipliers(groups, scoring))[1] if is_scored else {}
        search = Search(plan, mean, unit, score_multipliers=noise)
        over = [
            name
            for name in caps
            if search.divergence(name, lifetime[name].order) > targets[name].divergence
        ]
        if not over:
            _warn_of_left_out(search)
            return search
        caps |= {name: 0.85 * caps[name] for name in over}
    raise BudgetExhaustedError(
        f"Choosing the best of {mean:g} trials costs more than share={share:g} of what is left, "
        "before any training. Raise share, or lower mean_trials. Nothing was charged."
    )


def _gaussian_cap(target: Target, mean: float) -> float:
    """The largest divergence of a Gaussian trial whose search meets `target`, by bisection."""
    if not target.order:
        return math.inf
    low, high = 0.0, target.divergence
    for _ in range(12):
        middle = (low + high) / 2
        trial = (GaussianSteps(1.0, math.sqrt(target.order / (2 * middle)), 1),)
        fits = search_divergence(trial, mean, target.order) <= target.divergence
        low, high = (middle, high) if fits else (low, middle)
    return low


def _warn_of_left_out(search: Search) -> None:
    left_out = [
        name
        for name, group in search.groups.items()
        if not (looks_empty(group) or any(p.sample_rates[name] for p in search.plan.phases))
    ]
    if left_out:
        warnings.warn(
            f"The trials do not train on {listed(left_out)}, whose share is too small for a "
            "search. To include them, raise share or lower mean_trials.",
            PrivacyWarning,
            stacklevel=4,
        )
