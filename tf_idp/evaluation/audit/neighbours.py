"""Measures, without noise, how far one more record can move a batch's sum.

A crowd as large as the plan's batch is drawn at every step, each record with a weight to itself. At
each step one canary joins it, whose gradient covers all variables and whose loss is below, amid,
tied with or above the crowd's. In the steps that these are compared with, a group without records
takes the canary's place, so that the declared sizes, and with them INO's tail, stay the same.

Claim: some batch's sum moves as far as is reported.

Argument: the factor on a record's gradient depends on losses and norms, not on directions. Had each
of the crowd's gradients pointed along the canary's where its factor rose, and against it where it
fell, the sum would have moved by the canary's term plus the sizes of all the changes.
"""

import math
from typing import NamedTuple

import numpy as np

from tf_idp.evaluation.audit.rig import TABLES, Records, Rig
from tf_idp.evaluation.metrics import Array
from tf_idp.privacy.budgets import Group
from tf_idp.privacy.plan import Phase, Plan, expected_batch_size

_PLACES = (-1, 0.2, 0.4, 0.6, 2)  # The canaries' losses, where the crowd's run from 0 to 1.
_ROUNDING = 1e-6  # Of a term that passed through a few float32 operations, and back.


class Reach(NamedTuple):
    """The largest movements, in clip norms, by a record with the least and the most clip norm."""

    factors: list[float]
    findings: list[str]


def measure_reach(plan: Plan, rig: Rig) -> Reach:
    crowd, norms = _crowd_and_norms(plan, rig)
    probe = _probe(crowd, norms)
    places = np.array(_PLACES) * crowd
    losses = np.concatenate([np.arange(crowd), places // 1 + 0.5, [crowd // 2]])
    count = len(losses) - crowd
    records = Records(
        groups=np.append(np.zeros(crowd, int), 2 + np.arange(count)),
        slots=np.repeat(np.minimum(np.arange(len(losses)), crowd)[:, None], TABLES, axis=1),
        sizes=4 * max(1, *norms) * np.repeat([[1, 0, 0], [1, 1, 1]], [crowd, count], axis=0),
        losses=losses.astype(np.float32),
    )
    seen: dict[int, Array] = {}
    findings = rig.train(
        probe, records, crowd + 1, lambda phase, sums: seen.update({phase: np.concatenate(sums)})
    )
    if len(seen) < probe.steps:
        return Reach([0.0], findings)
    if not seen[probe.steps - 1].any():
        findings.append("An empty batch got no noise.")
    factors = []
    for index, norm in enumerate(norms):
        alone, *joined = (seen[index * (count + 1) + step] for step in range(count + 1))
        factors.append(max(_movement(alone, each, crowd) for each in joined) / norm)
    return Reach(factors, findings)


def _movement(before: Array, after: Array, crowd: int) -> float:
    change = after - before
    moved = np.abs(change[:crowd]).sum() + np.linalg.norm(change[crowd:])
    return float(moved - _ROUNDING * np.abs(after).sum())


def _crowd_and_norms(plan: Plan, rig: Rig) -> tuple[int, list[float]]:
    """The largest expected batch, and the least and the most clip norm relative to the mean."""
    ratios = []
    for phase in plan.phases:
        drawn = [
            (phase.clip_norms[name], group.size * phase.sample_rates[name])
            for name, group in plan.groups.items()
            if phase.sample_rates[name] and 0 < phase.clip_norms[name] < math.inf
        ]
        if drawn:
            norms, counts = np.transpose(drawn)
            ratios.extend(norms / np.average(norms, weights=counts))
    batch = max(expected_batch_size(plan, phase) for phase in plan.phases)
    split = 0 if rig.physical_size == math.inf else 2 * rig.physical_size
    crowd = min(max(16, batch, split), 2**12 if rig.writes_gradients_out else 2**16)
    return round(crowd), sorted({float(min(ratios, default=1)), float(max(ratios, default=1))})


def _probe(crowd: int, norms: list[float]) -> Plan:
    """For each clip norm a step without a canary and one with each; last, an empty batch."""
    visitors = ["nobody", *(f"canary {index}" for index in range(len(_PLACES) + 1))]
    sizes = {"crowd": crowd, **dict.fromkeys([*visitors, "nobody else"], 1)}

    def phase(drawn: tuple[str, ...], norm: float, noise_std: float) -> Phase:
        rates = {name: float(name in drawn) for name in sizes}
        return Phase(1, noise_std, crowd, rates, dict.fromkeys(sizes, norm) | {"crowd": 1.0})

    phases = [phase(("crowd", visitor), norm, 0.0) for norm in norms for visitor in visitors]
    groups = {name: Group(epsilon=math.inf, size=size) for name, size in sizes.items()}
    return Plan(groups, 1e-5, [*phases, phase(("nobody else",), 1.0, 1.0)], epochs=1)
