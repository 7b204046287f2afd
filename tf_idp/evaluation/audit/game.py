"""The canaries, the plan that they are trained by, and what is read from its steps.

Each canary has a weight to itself, where its gradient is far above every clip norm. A coin decides
whether it is in the data. Under INO the canaries have the highest loss and come with ballast:
records without a gradient and with a lower loss. The declared sizes are set so that the tail is as
long as the ballast is expected to be. Canaries thus lie where a record has its full weight, however
many they are and whatever sizes the user declared. Sizes have no other part in the mechanism.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_idp.evaluation.audit import bounds
from tf_idp.evaluation.audit.overlaps import Overlaps
from tf_idp.evaluation.audit.rig import TABLES, Records, Rig
from tf_idp.evaluation.metrics import Array
from tf_idp.privacy.budgets import Group
from tf_idp.privacy.plan import Phase, Plan

# Canaries that are left out cost no record, and it is their number that limits the bound.
ODDS = 16
PRIOR = 1 / ODDS
_BALLAST = 4
_LEAST_BLANKS = 256
_FAINT = 1e-5  # The second run's noise, as a share of the smallest clip norm.
_CLEAR = 12  # So many measured standard deviations are never noise.


@dataclasses.dataclass(frozen=True)
class Game:
    """One draw of the coins. Arrays over canaries have the axes [table, group, canary].

    Attributes:
        plan: The user's phases and budgets, with the made-up records' sizes and no correction.
        included: Which canaries are in the data.
        records: Those canaries, and the ballast.
        size: The length of a canary's gradient.
    """

    plan: Plan
    included: Array
    records: Records
    size: float

    @classmethod
    def of(cls, plan: Plan, rig: Rig, canaries: int) -> "Game":
        """`canaries` is how many of each group are expected in the data."""
        fraction, count = rig.tail_fraction, len(plan.groups)
        ballast = 0 if fraction is None else _BALLAST * canaries
        declared = canaries if fraction is None else math.ceil(ballast / fraction)
        groups = {n: dataclasses.replace(group, size=declared) for n, group in plan.groups.items()}
        resized = Plan(groups, plan.delta, plan.phases, plan.accountant, epochs=plan.epochs)

        included = (
            np.random.default_rng().random((TABLES, count, ODDS * canaries // TABLES)) < PRIOR
        )
        tables, slots = np.nonzero(included.reshape(TABLES, -1))
        size = 4 * max((norm for phase in plan.phases for norm in _finite_norms(phase)), default=1)
        rest = count * ballast
        records = Records(
            groups=np.append(slots // included.shape[2], np.repeat(np.arange(count), ballast)),
            slots=np.repeat(np.pad(slots, (0, rest))[:, None], TABLES, axis=1),
            sizes=np.pad(size * np.eye(TABLES + 1)[tables], [(0, rest), (0, 0)]),
            losses=np.pad(np.ones(len(slots), np.float32), (0, rest)),
        )
        return cls(resized, included, records, size)

    @property
    def table_size(self) -> int:
        """A table has its canaries' weights, then blank ones, which get nothing but noise."""
        used = self.included[0].size
        return used + max(_LEAST_BLANKS, min(used // 4, 2**15))

    def faint_plan(self) -> Plan:
        """The same steps with so little noise that each drawn canary stands out."""
        phases = []
        for phase in self.plan.phases:
            faint = _FAINT * min(_finite_norms(phase), default=self.size)
            phases.append(dataclasses.replace(phase, noise_std=min(faint, phase.noise_std)))
        groups = {n: Group(epsilon=math.inf, size=g.size) for n, g in self.plan.groups.items()}
        return Plan(groups, self.plan.delta, phases, epochs=self.plan.epochs)

    def split(self, sums: list[Array]) -> tuple[Array, list[Array]]:
        """A step's values at the canaries' weights, and each variable's blank values."""
        used = self.included[0].size
        at_canaries = np.reshape([each[:used] for each in sums[:TABLES]], self.included.shape)
        return at_canaries, [*(each[used:] for each in sums[:TABLES]), *sums[TABLES:]]

    def column(self, by_group: Mapping[Any, float]) -> Array:
        return np.array([[by_group[name]] for name in self.plan.groups])


class Scores:
    """The attacker, who sees the weights after every step, but not the coins.

    A canary's score is the likelihood ratio of its weight's values, at the noise that is seen.
    """

    def __init__(self, game: Game, overlaps: Overlaps) -> None:
        self._game, self._overlaps, self.values = game, overlaps, np.zeros(game.included.shape)
        # A group that the plan leaves out, or gives no influence, is watched all the same.
        rates = [game.column(phase.sample_rates) for phase in game.plan.phases]
        norms = [game.column(phase.clip_norms) for phase in game.plan.phases]
        self._rates = [np.where(each > 0, each, 1e-6) for each in rates]
        self._norms = [np.where(each > 0, np.minimum(each, game.size), game.size) for each in norms]

    def add(self, phase: int, seen: Array, blanks: list[Array]) -> None:
        noise = np.maximum(_deviations(blanks), 1e-6 * self._norms[phase])
        # The cap lets a canary that stands out count, even with less than its clip norm.
        shift = np.minimum(self._norms[phase] / noise, 10)
        self.values += bounds.step_loss(self._rates[phase], shift, seen / noise)
        self._overlaps.add_hints(seen > 0)


class Draws:
    """What the faint run shows of the canaries in the data, by [phase, group].

    Attributes:
        hits: How often one was seen to be drawn.
        trials: How often one could have been.
        reach: The most that one surely moved the sum.
    """

    def __init__(self, game: Game, overlaps: Overlaps) -> None:
        self._included, self._overlaps = game.included, overlaps
        steps = [phase.steps for phase in game.plan.phases]
        self.trials = np.outer(steps, game.included.sum(axis=(0, 2)))
        self.hits, self.reach = np.zeros_like(self.trials), np.zeros(self.trials.shape)

    def add(self, phase: int, seen: Array, blanks: list[Array]) -> None:
        clear = np.where(self._included, seen - _CLEAR * _deviations(blanks), 0)
        self.hits[phase] += (clear > 0).sum(axis=(0, 2))
        self.reach[phase] = np.maximum(self.reach[phase], clear.max(axis=(0, 2)))
        self._overlaps.add_batch(clear > 0)


def _deviations(blanks: list[Array]) -> Array:
    """The noise in each table, shaped to meet an array over canaries."""
    return np.sqrt([[[np.mean(np.square(each))]] for each in blanks[:TABLES]])


def _finite_norms(phase: Phase) -> list[float]:
    return [norm for norm in phase.clip_norms.values() if 0 < norm < math.inf]
