"""Measures the sums of a plan's correction, with an attacker in the place of its fitter.

The run is a real `fit`, so the records, their groups and the noise are those that a fitter meets.
The attacker asks for sums to which no record adds, and so sees the noise; asks for more than the
whole share; and, with faint noise, gives one canary of each group a row far above its clip norm.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np

from tf_idp.correction.outputs import Affine, Outputs
from tf_idp.correction.sums import NoisySums
from tf_idp.evaluation.audit import bounds
from tf_idp.evaluation.audit.rig import Rig
from tf_idp.evaluation.metrics import Array
from tf_idp.privacy.budgets import Group
from tf_idp.privacy.errors import PrivacyError
from tf_idp.privacy.plan import Correction, Phase, Plan
from tf_idp.training.batches import PoissonBatches

_BLANKS = 2**16
_SHARES = (0.2, 0.8)
_FAINT = 1e-9


class CorrectionEvidence(NamedTuple):
    """What the correction's two runs showed.

    Attributes:
        noise: The noise of each sum and of their difference, in units of what the plan asks for.
        reach: How far each group's canary moved a sum.
    """

    noise: list[Array]
    reach: Array
    findings: list[str]

    def most_noise(self, level: float) -> float:
        """An upper bound on the fresh noise, as a share of the plan's."""
        part = level / max(1, len(self.noise))
        sizes = (bounds.most_deviation(float(each @ each), len(each), part) for each in self.noise)
        return min(sizes, default=math.inf)


def measure_correction(plan: Plan, correction: Correction, rig: Rig) -> CorrectionEvidence:
    noise: list[Array] = []
    findings, reach = [], np.zeros(len(plan.groups))

    def see_noise(canaries: Array, sums: NoisySums) -> None:
        blanks = np.zeros((len(canaries), _BLANKS // len(plan.groups) + 256))
        noise.extend(sums(blanks, s) * math.sqrt(s) / correction.noise_std for s in _SHARES)
        noise.append((noise[0] - noise[1]) / math.sqrt(2))
        try:
            sums(blanks, 0.01)
        except PrivacyError:
            return
        findings.append("The correction can release more sums than the plan pays for.")

    def see_reach(canaries: Array, sums: NoisySums) -> None:
        size = 4 * max(1, *correction.clip_norms.values())
        reach[:] = sums(size * (canaries[:, None] == np.arange(len(reach))), 1.0) - 12 * _FAINT

    findings += _run(plan, correction, rig, see_noise)
    findings += _run(plan, Correction(_FAINT, correction.clip_norms), rig, see_reach)
    return CorrectionEvidence(noise, np.maximum(reach, 0), findings)


def _run(
    plan: Plan, correction: Correction, rig: Rig, attack: Callable[[Array, NoisySums], None]
) -> list[str]:
    """One step that draws nobody, and the correction. A canary's label is its group's index."""
    groups = {name: Group(epsilon=math.inf, size=1) for name in plan.groups}
    idle = Phase(1, 1.0, 1, dict.fromkeys(groups, 0.0), dict.fromkeys(groups, 1.0))
    probe, calls = Plan(groups, plan.delta, [idle], correction=correction), []

    def fitter(outputs: Outputs, sums: NoisySums, share: float) -> Affine:
        calls.append(share)
        attack(outputs.targets.ravel(), sums)
        return Affine(np.ones(1), np.zeros(1))

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, dtype="float32")])
    model.compile(rig.optimizer(probe), "mse", **rig.compile_options)
    model.optimizer._workshop.fitters = {"linear": fitter}
    labels = np.arange(len(groups), dtype=np.float32)
    batches = PoissonBatches((labels[:, None], labels), probe, np.array(list(groups), object))
    model.fit(batches, verbose=0)
    spent = model.optimizer.privacy_spent()
    checks = {
        "The correction did not run exactly once.": len(calls) == 1,
        "The ledger shows less than the correction costs.": all(
            spent[name] >= epsilon * (1 - 1e-3) for name, epsilon in probe.epsilons().items()
        ),
    }
    return [finding for finding, passed in checks.items() if not passed]
