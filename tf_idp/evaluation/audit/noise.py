"""Measures the noise on weights that no record touches.

Claim: if the noise is independent and Gaussian at the plan's size, `most_noise` is below that size
with probability `level` at most.

Argument: each variable's values, and each scaled difference of disjoint sets of values, are then
draws of that Gaussian. Each gives a χ² bound at an equal part of the level. Two sets of 128 signs
agree with probability 2^−128.
"""

import collections
import math
from collections.abc import Iterator

import numpy as np

from tf_idp.evaluation.audit import bounds
from tf_idp.evaluation.audit.rig import TABLES
from tf_idp.evaluation.metrics import Array
from tf_idp.privacy.plan import Plan

_KEPT = 128


class Noise:
    """One run's noise, in units of what its plan asks for. Phases without noise stay empty."""

    def __init__(self, plan: Plan) -> None:
        self._planned = [phase.noise_std for phase in plan.phases]
        self.totals = np.zeros((len(plan.phases), TABLES + 2, 2))  # Sums of squares, and counts.
        self._kept: list[list[Array]] = [[] for _ in plan.phases]

    def add(self, phase: int, blanks: list[Array]) -> None:
        if self._planned[phase]:
            scaled = [each / self._planned[phase] for each in blanks]
            self.totals[phase] += [_squares(each) for each in scaled]
            self._kept[phase].append(np.array([each[:_KEPT] for each in scaled[:TABLES]], "f4"))

    def samples(self, phase: int) -> Array:
        """With the axes [step, table, weight]."""
        return np.reshape(self._kept[phase], (-1, TABLES, _KEPT))


def most_noise(run: Noise, other_run: Noise, level: float) -> tuple[list[float], list[str]]:
    """Each phase's upper bound on the fresh noise, as a share of the plan's; and findings."""
    phases = range(len(run.totals))
    seen = collections.Counter(
        signs for each in (run, other_run) for p in phases for signs in _signs(each.samples(p))
    )
    shares, findings = [], []
    for phase in phases:
        own, other = run.samples(phase), other_run.samples(phase)
        pairs, common = len(own) // 2 * 2, min(len(own), len(other))
        differences = {
            "steps": own[:pairs:2] - own[1:pairs:2],
            "variables": own[:, 0] - own[:, 1],
            "runs": own[:common] - other[:common],
        }
        part = level / len(phases) / (len(run.totals[phase]) + len(differences))
        sizes = [bounds.most_deviation(total, count, part) for total, count in run.totals[phase]]
        left = {
            between: bounds.most_deviation(*_squares(values / math.sqrt(2)), part)
            for between, values in differences.items()
        }
        repeats = any(seen[signs] > 1 for signs in _signs(own))
        shares.append(0.0 if repeats else min(*sizes, *left.values()))
        between = min(left, key=left.__getitem__)
        if min(sizes) < 1:
            findings.append(
                f"In phase {phase + 1}, a variable's noise is at most {min(sizes):.3g} times the "
                "plan's."
            )
        elif left[between] < 1:
            findings.append(f"In phase {phase + 1}, {between} share their noise.")
        elif repeats:
            findings.append(f"In phase {phase + 1}, noise is used more than once.")
    return shares, findings


def _squares(values: Array) -> tuple[float, int]:
    return float(np.square(values, dtype=np.float64).sum()), values.size


def _signs(samples: Array) -> Iterator[bytes]:
    return (row.tobytes() for row in np.packbits(samples.reshape(-1, _KEPT) > 0, axis=1))
