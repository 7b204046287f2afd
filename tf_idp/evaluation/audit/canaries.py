"""`audit_plan`: attacks this library's own training with made-up records, group by group.

It trains three times. The plan's own steps give the bound that is free of assumptions, and the size
of the noise. The same steps with faint noise show how often each group is drawn and how far one of
its records moves the sum. Noiseless neighbouring batches show how far a record moves the others.
A plan's correction gets two more runs, for its noise and its clip norms.
From these measurements the sampled Gaussian's exact ε gives the second bound, much as Nasr et al.,
"Tight auditing of differentially private machine learning" (2023), audit one step and compose it.
A Gaussian curve is never fitted to the whole run, whose curve is not Gaussian if it samples.

Claim: if training follows the plan, the audit fails with probability 1 − confidence at most.

Argument: it fails only if a group's first bound is wrong, a measured rate is above the plan's, a
measured noise is below it, or batches seem to depend on each other; movements are measured without
chance. Otherwise the second bound is that of a mechanism at least as private as the plan's. All
these levels add up to 1 − confidence.
"""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from tf_idp.evaluation.audit import bounds
from tf_idp.evaluation.audit.correction import CorrectionEvidence, measure_correction
from tf_idp.evaluation.audit.game import ODDS, PRIOR, Draws, Game, Scores
from tf_idp.evaluation.audit.neighbours import measure_reach
from tf_idp.evaluation.audit.noise import Noise, most_noise
from tf_idp.evaluation.audit.overlaps import Overlaps
from tf_idp.evaluation.audit.rig import Rig
from tf_idp.evaluation.audit.verdict import GroupAudit, PlanAudit
from tf_idp.evaluation.metrics import Array, checked_confidence
from tf_idp.privacy import arguments, limits
from tf_idp.privacy.budgets import Name
from tf_idp.privacy.errors import PrivacyWarning
from tf_idp.privacy.plan import Plan, delta_of

# Measurements have so many samples that a small part of the level costs them little.
_MEASURING_SHARE = 0.02
_TOLERANCE = 1.002  # For the rounding of a record's term, which TensorFloat-32 takes to 0.1%.
_FEWEST, _MOST = 16, 2**21  # Canaries of one group, and of all.


def audit_plan(
    plan: Plan, *, confidence: float = 0.95, canaries: int | None = None, **options: Any
) -> PlanAudit:
    """Bounds each group's true ε from below, by running the real sampler, optimizer and `fit`.

    It uses none of your data, and spends no budget.

    Args:
        plan: The plan to audit.
        confidence: The least chance that all bounds of all groups hold together.
        canaries: How many made-up records each group gets. More give closer bounds and take
            longer. By default 256 to 8,192, by the size of the plan.
        **options: Those of the optimizer, such as `importance`, `physical_batch_size` and
            `gradient_method`, and `jit_compile` and `run_eagerly` as in `compile`. Keras's own
            arguments, such as `learning_rate`, act after the noise and are left out.

    Returns:
        A mapping from each group's name to its result. It prints as a table, and `passed` tells
        whether all is well.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"plan is a {type(plan).__name__}. Pass the result of tf_idp.calibrate.")
    confidence = checked_confidence(confidence)
    rig = Rig.of(plan, options)
    rig.optimizer(plan)  # Reports bad options before anything is derived from them.
    count = _affordable(plan, rig) if canaries is None else canaries
    count = arguments.count("canaries", count, least=_FEWEST)
    limits.require("canaries × groups", count * len(plan.groups), _MOST, "Pass fewer canaries.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PrivacyWarning)  # They would be about made-up records.
        evidence = Evidence.of(plan, rig, count)
        reach = measure_reach(plan, rig)
        if plan.correction:
            evidence.correction = measure_correction(plan, plan.correction, rig)
            evidence.findings += evidence.correction.findings
    evidence.findings += reach.findings
    return PlanAudit(judge(evidence, reach.factors, confidence), confidence, count)


@dataclasses.dataclass
class Evidence:
    """What the plan's own run and the faint one showed."""

    plan: Plan
    game: Game
    scores: Scores
    draws: Draws
    overlaps: Overlaps
    noise: Noise
    faint_noise: Noise
    findings: list[str]
    correction: CorrectionEvidence | None = None

    @classmethod
    def of(cls, plan: Plan, rig: Rig, canaries: int) -> "Evidence":
        game = Game.of(plan, rig, canaries)
        plans, overlaps = (game.plan, game.faint_plan()), Overlaps(game.included)
        scores, draws = Scores(game, overlaps), Draws(game, overlaps)
        found = cls(plan, game, scores, draws, overlaps, Noise(plans[0]), Noise(plans[1]), [])
        with tqdm(
            desc="Auditing", total=2 * game.plan.steps, unit=" steps", delay=3, leave=False
        ) as bar:

            def run(plan: Plan, canaries: Scores | Draws, noise: Noise) -> None:
                def watch(phase: int, sums: list[Array]) -> None:
                    seen, blanks = game.split(sums)
                    canaries.add(phase, seen, blanks)
                    noise.add(phase, blanks)
                    bar.update()

                found.findings += rig.train(plan, game.records, game.table_size, watch)

            run(plans[0], found.scores, found.noise)
            run(plans[1], found.draws, found.faint_noise)
        return found


def judge(evidence: Evidence, factors: list[float], confidence: float) -> dict[Name, GroupAudit]:
    """`factors` are how far a record moved a neighbouring batch, in clip norms."""
    game, draws, plan = evidence.game, evidence.draws, evidence.plan
    measuring = _MEASURING_SHARE * (1 - confidence)
    guessing = (1 - confidence - measuring) / len(plan.groups)
    noise_shares, common = most_noise(evidence.noise, evidence.faint_noise, measuring / 4)
    common += evidence.overlaps.findings(measuring / 4) + evidence.findings
    if max(factors) > _TOLERANCE:
        common.append(f"One more record moved the sum by {max(factors):.3g} times its clip norm.")
    final_share = evidence.correction.most_noise(measuring / 4) if evidence.correction else 1.0
    if final_share < 1:
        common.append(f"The correction's noise is at most {final_share:.3g} times the plan's.")
    rates = bounds.least_rate(draws.hits, draws.trials, measuring / 4 / draws.hits.size)

    results, claims = {}, plan.epsilons()
    for index, name in enumerate(plan.groups):
        findings, steps = list(common), []
        measured = rates[:, index], draws.reach[:, index], noise_shares
        for number, (phase, rate, reach, share) in enumerate(
            zip(plan.phases, *measured, strict=True), 1
        ):
            where, norm = f"In phase {number}, a record of {name!r}", phase.clip_norms[name]
            if rate > phase.sample_rates[name]:
                findings.append(
                    f"{where} is drawn at a rate of at least {rate:.3g}, not "
                    f"{phase.sample_rates[name]:.3g}."
                )
            if reach > _TOLERANCE * norm:
                findings.append(f"{where} moved the sum by {reach:.3g}, not at most {norm:.3g}.")
            if min(factors) > _TOLERANCE:
                reach = max(reach, min(factors) * norm)
            noise = _TOLERANCE * share * phase.noise_std if phase.noise_std else 0.0
            shift = reach / noise if noise else math.inf
            steps.append(bounds.Steps(float(rate), shift if reach else 0.0, phase.steps))
        if plan.correction and evidence.correction:
            reach, norm = evidence.correction.reach[index], plan.correction.clip_norms[name]
            if reach > _TOLERANCE * norm:
                findings.append(
                    f"In the correction, a record of {name!r} moved the sum by {reach:.3g}, not at "
                    f"most {norm:.3g}."
                )
            noise = _TOLERANCE * final_share * plan.correction.noise_std
            steps.append(bounds.Steps(1.0, reach / noise if noise else math.inf, 1))
        delta = delta_of(plan, name)
        scores, included = (np.ravel(a[:, index]) for a in (evidence.scores.values, game.included))
        results[name] = GroupAudit(
            claims[name],
            delta,
            bounds.epsilon_from_scores(scores, included, PRIOR, delta, guessing),
            bounds.epsilon_of_sampled_gaussians(steps, delta),
            tuple(dict.fromkeys(findings)),
        )
    return results


def _affordable(plan: Plan, rig: Rig) -> int:
    """As many canaries as keep the weights that are read, and the records drawn, within bounds."""
    weights = ODDS * len(plan.groups)
    draws = 1 + 5 * sum(phase.steps * sum(phase.sample_rates.values()) for phase in plan.phases)
    count = min(3e7 / (weights * plan.steps), min(2e6, 2e3 * rig.physical_size) / draws)
    if rig.writes_gradients_out:  # Every record then costs as much as all the weights.
        return int(np.clip(min(count, math.sqrt(2e9 / (weights * draws))), _FEWEST, 8192))
    return int(np.clip(count, 256, 8192))
