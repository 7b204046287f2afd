"""The plan: the one source of every number that sampler, mechanism and ledger use."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from tf_idp.privacy import arguments, curves, encoding, limits, pld, progress, statement
from tf_idp.privacy.budgets import (
    ByGroup,
    Group,
    Name,
    checked_groups,
    count_epsilon,
    is_protected,
    listed,
)
from tf_idp.privacy.errors import PrivacyError, PrivacyWarning
from tf_idp.privacy.orders import Floats, GaussianSteps
from tf_idp.privacy.renyi import epsilon_and_order

# Version 2 added noisy counts and the accountant "pld", and version 3 the correction. A plan is
# written in the lowest version that holds it.
_FORMAT, _VERSION = "tf_idp.plan", 3


@dataclasses.dataclass(frozen=True)
class Phase:
    """A run of identical steps.

    Attributes:
        steps: How many.
        noise_std: Standard deviation of the noise on the sum of clipped gradients.
        batch_size: What the noisy sum is divided by. It need not match the rates.
        sample_rates: Each group's chance, per record, of joining a batch. 0 leaves it out.
        clip_norms: Each group's bound on the L2 norm of a record's gradient.
    """

    steps: int
    noise_std: float
    batch_size: float
    sample_rates: Mapping[Any, float]
    clip_norms: Mapping[Any, float]

    def __post_init__(self) -> None:
        rates = {
            name: arguments.share(f"sample_rates[{name!r}]", rate)
            for name, rate in ByGroup(self.sample_rates, "sample_rates").items()
        }
        norms = {
            name: arguments.number(f"clip_norms[{name!r}]", norm, "0 or more", lambda v: v >= 0)
            for name, norm in ByGroup(self.clip_norms, "clip_norms").items()
        }
        _settle(
            self,
            steps=arguments.count("steps", self.steps),
            noise_std=arguments.non_negative("noise_std", self.noise_std),
            batch_size=arguments.positive("batch_size", self.batch_size),
            sample_rates=ByGroup(rates),
            clip_norms=ByGroup(norms),
        )


@dataclasses.dataclass(frozen=True)
class Correction:
    """The noisy sums from which a plan's last step fits the slope and offsets of the outputs.

    Together they are one Gaussian mechanism over all records, charged with that step.

    Attributes:
        noise_std: Standard deviation of the noise, were they all one sum.
        clip_norms: Each group's bound on the L2 norm of a record's term. From 1 on a record counts
            in full, and 0 leaves the group out.
    """

    noise_std: float
    clip_norms: Mapping[Any, float]

    def __post_init__(self) -> None:
        norms = {
            name: arguments.non_negative(f"clip_norms[{name!r}]", norm)
            for name, norm in ByGroup(self.clip_norms, "clip_norms").items()
        }
        noise_std = arguments.positive("noise_std", self.noise_std)
        _settle(self, noise_std=noise_std, clip_norms=ByGroup(norms))


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Plan:
    """Every step of a training run, fixed beforehand. It cannot exist if a group would overspend.

    `calibrate` makes plans; they can also be written by hand. Two plans are equal when their
    groups, delta, phases, accountant and correction are.

    Attributes:
        groups: Name to `Group`.
        delta: The delta of each group that has none of its own.
        phases: The phases, in order.
        accountant: `"rdp"` or `"pld"`.
        epochs: Into how many epochs `fit` divides the steps. By default the expected number of
            passes over the data. It has no bearing on privacy.
        correction: What the last step spends on making the outputs true, or `None`.
    """

    groups: Mapping[Name, Group]
    delta: float
    phases: tuple[Phase, ...]
    accountant: str
    epochs: float = dataclasses.field(compare=False)
    correction: Correction | None
    # Set by `calibrate(after=)`, to catch a forgotten `ledger=`. It is neither saved nor compared.
    _needs_ledger = False

    def __init__(
        self,
        groups: Mapping[Any, Group],
        delta: float,
        phases: Sequence[Phase],
        accountant: str = "rdp",
        *,
        epochs: float | None = None,
        correction: Correction | None = None,
    ) -> None:
        groups = checked_groups(groups)
        _settle(
            self,
            groups=groups,
            delta=arguments.delta("delta", delta),
            phases=_checked_phases(phases, groups),
            accountant=checked_accountant(accountant),
            correction=_checked_correction(correction, groups),
        )
        _settle(self, epochs=_checked_epochs(self, epochs))
        _refuse_overspending(self)
        _warn_of_large_delta(self)

    @functools.cached_property
    def steps(self) -> int:
        """The number of steps in all phases."""
        return sum(phase.steps for phase in self.phases)

    def epsilons(self, steps: int | None = None) -> dict[Name, float]:
        """Each group's ε, with any noisy count, at the end or after the first `steps` steps."""
        steps = self.steps if steps is None else arguments.count("steps", steps, least=0)
        return {
            name: self._trained(name, steps) + count_epsilon(self.groups[name])
            for name in progress.shown(self.groups, "Accounting")
        }

    def privacy_curve(self, epsilon: ArrayLike) -> dict[Name, Any]:
        """Each group's least δ at `epsilon`, for the whole plan.

        Args:
            epsilon: A number, or an array of them, which gives an array for each group.
        """
        wanted = "a finite number of 0 or more"
        return self._along(curves.deltas, arguments.array("epsilon", epsilon, wanted, 1e300))

    def true_positive_rates(self, false_positive_rate: ArrayLike) -> dict[Name, Any]:
        """The largest share of each group's members that any membership attack can find.

        Args:
            false_positive_rate: The share of non-members that the attack takes for members: a
                number, or an array of them, which gives an array for each group.
        """
        wanted = "a number from 0 to 1"
        rates = arguments.array("false_positive_rate", false_positive_rate, wanted, 1)
        return self._along(curves.true_positive_rates, rates)

    def statement(self, unit: str = "record") -> str:
        """What a model trained by this plan guarantees, in plain words.

        Args:
            unit: `"record"`, or `"person"` for training with `PoissonBatches(units=)`.
        """
        return statement.in_words(
            guarantees(self),
            self.steps,
            statement.correction_notes([self]),
            unit=unit,
            accountant=self.accountant,
        )

    def to_json(self) -> str:
        """The plan as versioned JSON text."""
        return encoding.dumps(plan_to_data(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        """Reads what `to_json` wrote, and checks the budgets again."""
        return plan_from_data(encoding.loads(text, "plan"))

    @classmethod
    def from_noise_multiplier(
        cls,
        *,
        noise_multiplier: float,
        l2_norm_clip: float,
        batch_size: float,
        number_of_examples: int,
        delta: float,
        epochs: float | None = None,
        steps: int | None = None,
    ) -> "Plan":
        """Plain DP-SGD from TF Privacy's numbers. The one group, `"all"`, gets the ε they cost."""
        sigma = arguments.non_negative("noise_multiplier", noise_multiplier)
        clip = arguments.positive("l2_norm_clip", l2_norm_clip)
        batch_size = arguments.positive("batch_size", batch_size)
        size = arguments.count("number_of_examples", number_of_examples)
        steps = arguments.steps_of_run(epochs, steps, size, batch_size)
        run = GaussianSteps(batch_size / size, sigma, steps)
        epsilon = epsilon_and_order([run], arguments.delta("delta", delta))[0]
        # Rounded up, so that the plan still loads where the last digits come out differently.
        group = Group(epsilon=epsilon * (1 + 1e-7) + 1e-9, size=size)
        phase = Phase(steps, sigma * clip, batch_size, {"all": run.rate}, {"all": clip})
        return cls({"all": group}, delta, [phase], epochs=epochs)

    def __repr__(self) -> str:
        return statement.plan_table(self, guarantees(self))

    def _trained(self, name: Name, steps: int) -> float:
        """A group's ε for the first `steps` steps, without its count."""
        runs = tuple(steps_met_by(self, name, steps))
        if self.accountant == "pld":
            return pld.epsilon(runs, delta_of(self, name))
        return epsilon_and_order(runs, delta_of(self, name))[0]

    def _along(self, curve: Callable[..., Floats], points: Floats) -> dict[Name, Any]:
        values = {}
        for name in progress.shown(self.groups, "Computing curves"):
            runs, group = tuple(steps_met_by(self, name, self.steps)), self.groups[name]
            found = curve(runs, delta_of(self, name), count_epsilon(group), points)
            values[name] = found if points.ndim else float(found)
        return values


def delta_of(plan: Plan, name: Name) -> float:
    return plan.groups[name].delta or plan.delta


def steps_met_by(plan: Plan, name: Name, steps: int) -> Iterator[GaussianSteps]:
    """The plan's first `steps` steps, as the mechanisms that one group meets."""
    for numbers, each in schedule(plan, name):
        if numbers.start < steps:
            yield each._replace(steps=min(steps, numbers.stop) - numbers.start)


def schedule(plan: Plan, name: Name) -> Iterator[tuple[range, GaussianSteps]]:
    """Each mechanism that one group meets, with the numbers of the steps that run it."""

    def multiplier(part: Phase | Correction) -> float:
        return part.noise_std / part.clip_norms[name] if part.clip_norms[name] else math.inf

    start = 0
    for phase in plan.phases:
        numbers = range(start, start := start + phase.steps)
        yield numbers, GaussianSteps(phase.sample_rates[name], multiplier(phase), phase.steps)
    if plan.correction:
        yield range(start - 1, start), GaussianSteps(1.0, multiplier(plan.correction), 1)


def expected_batch_size(plan: Plan, phase: Phase) -> float:
    """By the declared sizes."""
    return math.fsum(group.size * phase.sample_rates[name] for name, group in plan.groups.items())


def guarantees(plan: Plan) -> list[statement.Guarantee]:
    epsilons = plan.epsilons()
    return [
        statement.Guarantee(
            name,
            group.size,
            group.epsilon,
            epsilons[name],
            delta_of(plan, name),
            count_epsilon=count_epsilon(group),
            runs=tuple(steps_met_by(plan, name, plan.steps)),
        )
        for name, group in plan.groups.items()
    ]


def checked_accountant(accountant: str) -> str:
    if accountant not in ("rdp", "pld"):
        raise ValueError(f"accountant is {accountant!r}. Pass 'rdp' or 'pld'.")
    return accountant


def plan_to_data(plan: Plan) -> dict[str, Any]:
    """The plan as JSON values. A phase's lists are in the order of the groups."""
    is_counted = any(group.count for group in plan.groups.values())
    data = {
        "format": _FORMAT,
        "version": 1 if plan.accountant == "rdp" and not is_counted else 2,
        "accountant": plan.accountant,
        "delta": plan.delta,
        "epochs": plan.epochs,
        "groups": encoding.groups_to_data(plan.groups),
        "phases": [
            {
                "steps": phase.steps,
                "noise_std": phase.noise_std,
                "batch_size": phase.batch_size,
                "sample_rates": [phase.sample_rates[name] for name in plan.groups],
                "clip_norms": [encoding.from_float(phase.clip_norms[name]) for name in plan.groups],
            }
            for phase in plan.phases
        ],
    }
    if plan.correction is None:
        return data
    norms = [plan.correction.clip_norms[name] for name in plan.groups]
    correction = {"noise_std": plan.correction.noise_std, "clip_norms": norms}
    return data | {"version": 3, "correction": correction}


def plan_from_data(data: Any) -> Plan:
    with encoding.reading(data, "plan", _FORMAT, _VERSION):
        groups = encoding.groups_from_data(data["groups"])
        phases = [
            Phase(
                phase["steps"],
                phase["noise_std"],
                phase["batch_size"],
                dict(zip(groups, phase["sample_rates"], strict=True)),
                dict(zip(groups, map(encoding.to_float, phase["clip_norms"]), strict=True)),
            )
            for phase in data["phases"]
        ]
        options = {"epochs": data["epochs"], "correction": None}
        if data["version"] >= 3:
            norms = dict(zip(groups, data["correction"]["clip_norms"], strict=True))
            options["correction"] = Correction(data["correction"]["noise_std"], norms)
        return Plan(groups, data["delta"], phases, data["accountant"], **options)


def _settle(frozen: object, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)


def _checked_phases(phases: Sequence[Phase], groups: Mapping[Name, Group]) -> tuple[Phase, ...]:
    if not isinstance(phases, Sequence) or not all(isinstance(each, Phase) for each in phases):
        raise TypeError(f"phases is {phases!r}. Pass a list of tf_idp.Phase.")
    if not phases:
        raise ValueError("phases is empty. Pass at least one tf_idp.Phase.")
    arguments.limited_steps(sum(phase.steps for phase in phases))
    cells = len(groups) * len(phases)
    limits.require("Groups × phases", cells, limits.GROUPS_TIMES_PHASES, "Use fewer phases.")
    for number, phase in enumerate(phases, 1):
        for field, named in ("sample_rates", phase.sample_rates), ("clip_norms", phase.clip_norms):
            if set(named) != set(groups):
                raise ValueError(
                    f"Phase {number} has {field} for {listed(named)}, but the groups are "
                    f"{listed(groups)}. Give one number for each group; a rate of 0 leaves it out."
                )
    return tuple(phases)


def _checked_correction(
    correction: Correction | None, groups: Mapping[Name, Group]
) -> Correction | None:
    if not isinstance(correction, Correction | None):
        raise TypeError(f"correction is {correction!r}. Pass a tf_idp.Correction, or None.")
    if correction and set(correction.clip_norms) != set(groups):
        raise ValueError(
            f"The correction has clip_norms for {listed(correction.clip_norms)}, but the groups "
            f"are {listed(groups)}. Give one number for each group; 0 leaves it out."
        )
    return correction


def _checked_epochs(plan: Plan, epochs: float | None) -> float:
    if epochs is None:
        seen = sum(phase.steps * expected_batch_size(plan, phase) for phase in plan.phases)
        passes = round(seen / sum(group.size for group in plan.groups.values()))
        return min(max(passes, 1), plan.steps)
    wanted = f"a number above 0 and at most the {plan.steps} steps"
    epochs = arguments.number("epochs", epochs, wanted, lambda v: 0 < v <= plan.steps)
    return int(epochs) if epochs.is_integer() else epochs


def _refuse_overspending(plan: Plan) -> None:
    over = [
        f"{name!r} would spend ε = {epsilon:.8g} of {plan.groups[name].epsilon:.8g}"
        for name, epsilon in plan.epsilons().items()
        if not epsilon <= plan.groups[name].epsilon
    ]
    if over:
        more = f"; so would {len(over) - 8} more groups" if len(over) > 8 else ""
        raise PrivacyError(
            f"This plan overspends: {'; '.join(over[:8])}{more}. Raise noise_std, lower the steps "
            "or those groups' rates or clip norms, or let tf_idp.calibrate find the numbers."
        )


def _warn_of_large_delta(plan: Plan) -> None:
    sizes = {name: group.size for name, group in plan.groups.items() if is_protected(group)}
    exposed = math.fsum(size * delta_of(plan, name) for name, size in sizes.items())
    if exposed >= 1 - 1e-12:
        warnings.warn(
            f"delta is large for this many records: size × δ sums to {exposed:.3g}, so a method "
            "that published a record outright would meet this guarantee. Choose a delta well "
            f"below {1 / sum(sizes.values()):.1e}.",
            PrivacyWarning,
            stacklevel=3,
        )
