"""Turns budgets into a plan."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tf_idp.privacy import arguments, published, reserve
from tf_idp.privacy.allowance import Allowance
from tf_idp.privacy.balanced import DEFAULT_BALANCE, balanced
from tf_idp.privacy.budgets import Group, Name, checked_groups, listed, looks_empty, strictest_first
from tf_idp.privacy.errors import PrivacyWarning
from tf_idp.privacy.ledger import Ledger
from tf_idp.privacy.plan import Correction, Phase, Plan, checked_accountant
from tf_idp.privacy.targets import Target, targets_of

METHODS = ("balanced", "uniform", "sample", "scale", "combined")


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
    after: Ledger | None = None,
    balance: float | None = None,
    sample_share: float | None = None,
    correction: float | None = None,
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
        accountant: `"rdp"`, or `"pld"`, which is slower and needs less noise.
        after: A ledger. The plan then also fits what each group has left in it, and leaves out a
            group that has nothing left. Pass it to the optimizer too: without a ledger, such a
            plan refuses to train.
        balance: For `"balanced"`: from 0 (best overall) to 1 (protect the worst-off group). The
            default is 0.5.
        sample_share: For `"combined"`: from 0 (Scale) to 1 (Sample). The default is 0.5.
        correction: The part of each budget that goes on making the outputs true: the last step
            then averages the weights, and fits a private slope and offsets into the last layer.
            The default is 0.1 for `"balanced"`, and 0, which turns all that off, for the others.

    Raises:
        PrivacyError: A budget is too small to be met, or the groups are not the ledger's.
        BudgetExhaustedError: No group has anything left in the ledger.
    """
    groups = checked_groups(groups)
    checked_accountant(accountant)
    if method not in METHODS:
        raise ValueError(f"method is {method!r}. Pass one of {listed(METHODS)}.")
    if sample_share is not None and method != "combined":
        raise ValueError(f"sample_share has no effect on {method!r}. Pass method='combined'.")
    if balance is not None and method != "balanced":
        raise ValueError(f"balance has no effect on {method!r}. Pass method='balanced'.")
    allowances = _allowances(after)
    if allowances and accountant == "pld":
        _warn("A ledger charges Rényi divergences, so this plan uses accountant='rdp' instead.")
        accountant = "rdp"
    batch_size = arguments.positive("batch_size", batch_size)
    total = sum(group.size for group in groups.values())
    request = _request(
        groups,
        targets_of(groups, arguments.delta("delta", delta), accountant, allowances),
        batch_size,
        arguments.steps_of_run(epochs, steps, total, batch_size),
        arguments.positive("l2_norm_clip", l2_norm_clip),
    )
    final = None
    if share := _correction_share(correction, method):
        final, request = reserve.reserve(request, share)
        final = Correction(final.noise_std, dict.fromkeys(groups, 0.0) | dict(final.clip_norms))
    phases = [_for_all(groups, each) for each in _phases(request, method, balance, sample_share)]
    plan = Plan(groups, delta, phases, accountant, epochs=epochs, correction=final)
    object.__setattr__(plan, "_needs_ledger", isinstance(after, Ledger))
    for concern in _concerns(plan, request, method):
        _warn(concern)
    return plan


def _correction_share(correction: float | None, method: str) -> float:
    if correction is None:
        return reserve.DEFAULT_SHARE if method == "balanced" else 0.0
    return arguments.number("correction", correction, "from 0 to 0.5", lambda v: 0 <= v <= 0.5)


def _allowances(ledger: Ledger | None) -> Mapping[Name, Allowance]:
    if ledger is not None and not hasattr(ledger, "_allowances"):
        raise TypeError(f"after is {ledger!r}. Pass a tf_idp.Ledger.")
    return {} if ledger is None else ledger._allowances()


def _request(
    groups: Mapping[Name, Group],
    targets: tuple[Target, ...],
    batch_size: float,
    steps: int,
    clip: float,
) -> published.Request:
    """The batch is drawn from the groups that have a target."""
    taking_part = [groups[target.name] for target in targets]
    sizes = np.array([group.size for group in taking_part], np.float64)
    batch_size = min(batch_size, float(sizes.sum()))
    weights = np.where([looks_empty(group) for group in taking_part], 0, sizes)
    weights = weights if weights.any() else sizes
    rate = float(batch_size / sizes.sum())
    return published.Request(targets, weights / weights.sum(), rate, batch_size, steps, clip)


def _for_all(groups: Mapping[Name, Group], phase: Phase) -> Phase:
    """`phase`, with the groups that it lacks left out."""
    least_clip = min(phase.clip_norms.values())
    return dataclasses.replace(
        phase,
        sample_rates={name: phase.sample_rates.get(name, 0.0) for name in groups},
        clip_norms={name: phase.clip_norms.get(name, least_clip) for name in groups},
    )


def _phases(
    request: published.Request, method: str, balance: float | None, sample_share: float | None
) -> list[Phase]:
    if method == "balanced":
        balance = DEFAULT_BALANCE if balance is None else arguments.share("balance", balance)
        return balanced(request, balance, is_corrected=bool(request.targets[0].reserved))
    if method == "combined":
        share = 0.5 if sample_share is None else arguments.share("sample_share", sample_share)
        return [published.combined(request, share)]
    plain = {"uniform": published.uniform, "sample": published.sample, "scale": published.scale}
    return [plain[method](request)]


def _concerns(plan: Plan, request: published.Request, method: str) -> Iterator[str]:
    taking_part = {target.name: plan.groups[target.name] for target in request.targets}
    if spent := [name for name in plan.groups if name not in taking_part]:
        yield (
            f"The ledger has no budget left for {listed(spent)}. This plan leaves those records "
            "out, so the model may serve them badly."
        )
    rates = plan.phases[0].sample_rates
    unseen = [
        name
        for name, group in taking_part.items()
        if rates[name] * group.size * plan.steps < 1
        and rates[name] < request.rate / 100
        and not looks_empty(group)
    ]
    if method == "sample" and unseen:
        yield (
            f"With method='sample' the budgets are too far apart: probably no record of "
            f"{listed(unseen)} will ever be drawn. Use the default method."
        )
    strictest = strictest_first(taking_part)[0]
    seen = min((g.epsilon for g in taking_part.values() if not looks_empty(g)), default=0)
    if method == "uniform" and taking_part[strictest].epsilon < 0.9 * seen:
        yield (
            f"With method='uniform' everyone gets the noise of {strictest!r}, which may be empty. "
            "Use the default method, or pass between= or levels= to group_budgets."
        )


def _warn(message: str) -> None:
    warnings.warn(message, PrivacyWarning, stacklevel=3)
