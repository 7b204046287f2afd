"""Turns budgets into a plan."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_idp.privacy import arguments, published
from tf_idp.privacy.balanced import DEFAULT_BALANCE, balanced
from tf_idp.privacy.budgets import Group, Name, checked_groups, is_protected, listed
from tf_idp.privacy.errors import PrivacyWarning
from tf_idp.privacy.plan import Phase, Plan, checked_accountant
from tf_idp.privacy.solving import Target

_METHODS = ("balanced", "uniform", "sample", "scale", "combined")

# Taken literally, an infinite budget would drive the other groups' clip norms to zero.
_STAND_IN_EPSILON = 10.0


def calibrate(
    groups: Mapping[Any, Group],
    *,
    delta: float,
    batch_size: float,
    l2_norm_clip: float,
    epochs: float | None = None,
    steps: int | None = None,
    method: str = "balanced",
    accountant: str = "rdp",
    balance: float | None = None,
    sample_share: float | None = None,
) -> Plan:
    """Finds sampling rates, clip norms and noise that keep every group within its budget.

    Args:
        groups: Name to `Group`. A group with infinite ε is calibrated as if it had ε = 10, or twice
            the largest finite budget if that is more.
        delta: The delta of each group that has none of its own.
        batch_size: The expected number of records in a step. It may be fractional.
        l2_norm_clip: The clip norm around which the groups' own are set.
        epochs: Passes over the data. Give this or `steps`.
        steps: The number of steps.
        method: `"balanced"`, `"uniform"`, `"sample"`, `"scale"` or `"combined"`.
        accountant: `"rdp"`.
        balance: For `"balanced"`: from 0 (best overall) to 1 (protect the worst-off group). The
            default is 0.5.
        sample_share: For `"combined"`: from 0 (Scale) to 1 (Sample). The default is 0.5.

    Raises:
        PrivacyError: A budget is too small to be met.
    """
    groups = checked_groups(groups)
    checked_accountant(accountant)
    if method not in _METHODS:
        raise ValueError(f"method is {method!r}. Pass one of {listed(_METHODS)}.")
    if sample_share is not None and method != "combined":
        raise ValueError(f"sample_share has no effect on {method!r}. Pass method='combined'.")
    if balance is not None and method != "balanced":
        raise ValueError(f"balance has no effect on {method!r}. Pass method='balanced'.")
    sizes = np.array([group.size for group in groups.values()], np.float64)
    batch_size = arguments.positive("batch_size", batch_size)
    request = published.Request(
        targets=_targets(groups, arguments.delta("delta", delta)),
        shares=sizes / sizes.sum(),
        rate=float(batch_size / sizes.sum()),
        batch_size=batch_size,
        steps=arguments.steps_of_run(epochs, steps, int(sizes.sum()), batch_size),
        clip=arguments.positive("l2_norm_clip", l2_norm_clip),
    )
    phases = _phases(request, method, balance, sample_share)
    plan = Plan(groups, delta, phases, accountant, epochs=epochs)
    if method == "sample":
        _warn_of_unseen_groups(plan, request.rate)
    return plan


def _targets(groups: Mapping[Name, Group], delta: float) -> tuple[Target, ...]:
    finite = [group.epsilon for group in groups.values() if is_protected(group)]
    most = max([_STAND_IN_EPSILON, *(2 * epsilon for epsilon in finite)])
    return tuple(
        Target(name, min(group.epsilon, most), group.delta or delta)
        for name, group in groups.items()
    )


def _phases(
    request: published.Request, method: str, balance: float | None, sample_share: float | None
) -> list[Phase]:
    if method == "balanced":
        return balanced(
            request, DEFAULT_BALANCE if balance is None else arguments.share("balance", balance)
        )
    if method == "combined":
        share = 0.5 if sample_share is None else arguments.share("sample_share", sample_share)
        return [published.combined(request, share)]
    plain = {"uniform": published.uniform, "sample": published.sample, "scale": published.scale}
    return [plain[method](request)]


def _warn_of_unseen_groups(plan: Plan, common_rate: float) -> None:
    rates = plan.phases[0].sample_rates
    unseen = [
        name
        for name, group in plan.groups.items()
        if rates[name] * group.size * plan.steps < 1 and rates[name] < common_rate / 100
    ]
    if unseen:
        warnings.warn(
            f"With method='sample' the budgets are too far apart: probably no record of "
            f"{listed(unseen)} will ever be drawn. Use the default method.",
            PrivacyWarning,
            stacklevel=3,
        )
