"""What a data set's groups have spent, over all runs.

Claim: all that one ledger admits is together (ε, δ)-DP for each group at its lifetime budget, also
if each plan was chosen after seeing the results of earlier ones.

Argument: the ledger is a Rényi filter (Feldman and Zrnic, "Individual privacy accounting via a
Rényi filter", 2021). Each group's budget and Rényi order are fixed before the first step, from
public numbers. A step or event is admitted only if the group's total divergence at that order still
converts to at most its budget. Choosing the best order afterwards, as `epsilons` does, is a
guarantee only for plans that were all fixed in advance. Each member must stay in one group. For a
person whose records name several, that needs every plan to agree on which is the strictest.

A ledger without declared budgets takes its first plan's, and admits that one run on the plan's own
guarantee. If the plan was accounted by privacy loss distributions, it may not fit the filter, and a
choice between the two guarantees would be neither. Such a ledger admits nothing else.
"""

import dataclasses
import math
import threading
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tf_idp.privacy import arguments, encoding, ledger_statement
from tf_idp.privacy.allowance import Allowance
from tf_idp.privacy.budgets import ByGroup, Group, Name, NoisyCount, checked_groups, listed
from tf_idp.privacy.errors import BudgetExhaustedError, PrivacyError
from tf_idp.privacy.events import Entry, Event, Release, Search, event_from_data
from tf_idp.privacy.orders import epsilon_at
from tf_idp.privacy.plan import Plan, delta_of
from tf_idp.privacy.renyi import epsilon_and_order, rdp_at
from tf_idp.privacy.runs import Run
from tf_idp.privacy.statement import checked_unit
from tf_idp.privacy.terms import Terms, budgets_of

_FORMAT, _VERSION = "tf_idp.ledger", 2
LOCK = threading.RLock()


class Ledger:
    """A ledger in memory. `tf_idp.Ledger` documents it, and can keep it in a file."""

    _is_in_file = False

    def __init__(
        self,
        *,
        groups: Mapping[Any, Group] | None = None,
        delta: float | None = None,
        unit: str | None = None,
    ) -> None:
        if groups is None and delta is not None:
            raise ValueError("Got a delta but no groups. Pass both, or neither.")
        budgets = {
            name: dataclasses.replace(group, delta=group.delta or arguments.delta("delta", delta))
            for name, group in ({} if groups is None else checked_groups(groups)).items()
        }
        unit = None if unit is None else checked_unit(unit)
        self._terms = Terms(budgets, unit=unit, is_declared=bool(budgets))
        self._runs: dict[str, Run] = {}
        self._events: dict[str, Event] = {}
        # Runs that are known to fit even if they all finish, so that their steps need no check.
        self._cleared: set[str] = set()
        self._recent: dict[Name, tuple[float, int, int]] = {}  # See `_epsilon`.

    @property
    def groups(self) -> Mapping[Name, Group]:
        """Name to `Group`, with the lifetime budgets. Empty until they are fixed."""
        return ByGroup(self._terms.budgets)

    @property
    def unit(self) -> str | None:
        """`"record"` or `"person"`; `None` until it is fixed."""
        return self._terms.unit

    def epsilons(self) -> dict[Name, float]:
        """Each group's ε over all that is charged."""
        with LOCK:
            self._refresh()
            entries = self._entries()
            if (run := _own_plan(self._terms, entries)) and run.plan.accountant != "rdp":
                return run.plan.epsilons(run.steps)
            names = [*self._terms.budgets, *(name for each in entries for name in each.groups)]
            return {name: self._epsilon(name) for name in dict.fromkeys(names)}

    def plans(self) -> list[Plan]:
        """The plan of each run that has taken a step, oldest first, for resuming one."""
        with LOCK:
            self._refresh()
            return [each.plan for each in self._entries() if isinstance(each, Run)]

    def statement(self) -> str:
        """The guarantee for all that this ledger has charged or will charge, in plain words."""
        return self._statement()[0]

    def __repr__(self) -> str:
        return f"Ledger(runs={len(self.plans())}, epsilons={self.epsilons()})"

    # The methods below serve `Account`, calibration and the workflows. They are not public.

    def _entries(self) -> list[Entry]:
        return [*self._events.values(), *self._runs.values()]

    def _epsilon(self, name: Name, *, quick: bool = False) -> float:
        """One group's ε, at a cost that does not depend on the number of groups.

        With `quick` the best order is sought again only when the steps have grown by 5%. Any order
        gives an upper bound, and one that was best so lately gives nearly the same.
        """
        with LOCK:
            terms, entries = self._terms, self._entries()
            if name in terms.budgets and any(isinstance(each, Search) for each in entries):
                return _filtered(terms, entries, name)
            met = [each for each in entries if name in each.groups]
            steps = [
                part for each in met if not isinstance(each, Search) for part in each.met_by(name)
            ]
            spent = _cost_of(_counts(terms, met, name))
            if steps:
                delta, count = _delta(terms, met[0], name), sum(each.steps for each in steps)
                order, until, parts = self._recent.get(name, (2.0, 0, 0))
                if quick and count < until and parts == len(steps):
                    spent += max(0.0, float(epsilon_at(order, rdp_at(steps, order), delta)))
                else:
                    epsilon, order = epsilon_and_order(steps, delta)
                    self._recent[name] = order, count * 21 // 20 if epsilon else 0, len(steps)
                    spent += epsilon
            if met and _is_sole(terms, entries):  # Its plan may have a tighter accountant.
                return min(spent, met[0].groups[name].epsilon)
            return spent

    def _allowances(self) -> dict[Name, Allowance]:
        """What calibration must stay within. Fixes the orders; empty while there are no budgets."""
        with LOCK:
            if not self._terms.orders:
                self._terms, self._cleared = self._terms.with_orders(), set()
            terms, entries = self._terms, self._commitments()
            return {
                name: Allowance(
                    terms.orders[name],
                    _divergence(terms, entries, name),
                    group.epsilon,
                    group.delta or 0.0,
                    _counts(terms, entries, name),
                )
                for name, group in terms.budgets.items()
            }

    def _statement(self) -> tuple[str, dict[str, Any]]:
        """The statement of the lifetime budgets, in words and as JSON values."""
        with LOCK:
            self._refresh()
            entries = self._entries()
            if not self._terms.budgets:
                raise ValueError("This ledger has no budgets yet. Pass groups= and delta= to it.")
            if run := _own_plan(self._terms, entries):
                if run.plan.accountant != "rdp":
                    return ledger_statement.of_run(run)
            elif not any(isinstance(each, Run) and each.seeded for each in entries):
                try:
                    check(self._terms, entries)
                except PrivacyError as error:
                    raise PrivacyError(
                        "The weights of several runs were put together here, and they exceed the "
                        "budgets, so no statement can be made. Load the one checkpoint that you "
                        "want into a newly built model."
                    ) from error
            counted = {n: _cost_of(_counts(self._terms, entries, n)) for n in self._terms.budgets}
            return ledger_statement.of_lifetime(self._terms, entries, counted)

    def _require_unit(self, unit: str) -> None:
        _check_unit(self._terms.unit, unit)

    def _open(self, run: Run, *, may_adopt: bool) -> str:
        """Raises unless the rest of `run` fits, and returns the id under which it goes on."""
        with LOCK:
            if run.id not in self._cleared:
                self._clear(run)
            return run.id

    def _charge(self, run: Run, stretch: str) -> None:
        """Records `run`, which has one step more than before, in `stretch`."""
        with LOCK:
            if run.id not in self._runs:
                terms = self._terms_for(run)
                if terms != self._terms:
                    self._cleared &= {run.id}
            else:
                terms = self._terms
            if run.id not in self._cleared:
                try:
                    self._clear(run)
                except BudgetExhaustedError:  # Another run has taken its room; this step may fit.
                    self._cleared.clear()
                    check(terms, _with(self._entries(), run))
            self._terms, self._runs[run.id] = terms, run

    def _spend(self, event: Event) -> None:
        """Charges an event, before it happens."""
        with LOCK:
            terms = self._terms.with_orders()
            terms = dataclasses.replace(terms, unit=terms.unit or event.unit)
            check(terms, [*self._commitments(), event])
            self._terms, self._events[event.id] = terms, event
            self._cleared.clear()

    def _absorb(self, other: "Ledger") -> None:
        """Takes in another ledger's entries. No entry ever shrinks."""
        with LOCK:
            if other is self or not (other._runs or other._events):
                return
            before = self._terms, dict(self._runs), len(self._events)
            self._terms = self._terms.met(other._terms)
            self._events = self._events | other._events
            for run in other._runs.values():
                self._runs[run.id] = self._runs.get(run.id, run).merged(run)
            if before != (self._terms, self._runs, len(self._events)):
                self._cleared.clear()

    def _clear(self, run: Run) -> None:
        """Raises unless the rest of `run` fits. Other runs stay cleared if theirs does too."""
        terms, entries = self._terms_for(run), _with(self._commitments(), run.finished())
        finished = [
            each.finished() if isinstance(each, Run) and each.id in self._cleared else each
            for each in entries
        ]
        self._cleared &= set(self._runs)  # The plans of unstarted ones are not known here.
        if finished != entries:
            try:
                check(terms, finished)
                self._cleared.add(run.id)
                return
            except BudgetExhaustedError:
                pass
        check(terms, entries)
        self._cleared = {run.id}

    def _terms_for(self, run: Run) -> Terms:
        return dataclasses.replace(self._terms.with_plan(run.plan), unit=self.unit or run.unit)

    # A ledger in a file overrides these too.

    def _commitments(self) -> list[Entry]:
        """The entries, with what others are still entitled to spend."""
        return self._entries()

    def _refresh(self) -> None:
        """Learns what other processes have charged."""

    def _settle(self) -> None:
        """Gives back steps that were reserved and not taken."""

    def _close(self, run_id: str, *, interrupted: bool) -> None:
        """Notes that nobody here is training this run any more."""

    def _to_data(self) -> dict[str, Any]:
        with LOCK:
            terms = self._terms
            return {
                "format": _FORMAT,
                "version": _VERSION,
                "groups": encoding.groups_to_data(terms.budgets),
                "orders": [terms.orders[name] for name in terms.budgets] if terms.orders else [],
                "unit": terms.unit,
                "declared": terms.is_declared,
                "runs": [run.to_data() for run in self._runs.values()],
                "events": [event.to_data() for event in self._events.values()],
            }

    @staticmethod
    def _from_data(data: Any, known: "Ledger | None" = None) -> "Ledger":
        """Reading a plan checks it again, which is spared for the entries that `known` holds."""
        ledger = Ledger()
        known = known or ledger
        with encoding.reading(data, "ledger", _FORMAT, _VERSION, oldest=2):
            budgets, orders = encoding.groups_from_data(data["groups"]), {}
            if not all(group.delta for group in budgets.values()):
                raise ValueError("A group has no delta.")
            if data["runs"] or data["events"] or data["orders"]:
                orders = {
                    name: arguments.number("order", order, "more than 1", lambda v: 1 < v < 1e6)
                    for name, order in zip(budgets, data["orders"], strict=True)
                }
            unit = None if data["unit"] is None else checked_unit(data["unit"])
            ledger._terms = Terms(budgets, orders, unit, bool(data["declared"]))
            runs = [Run.from_data(each, known._runs) for each in data["runs"]]
            events = [known._events.get(e["id"]) or event_from_data(e) for e in data["events"]]
            ledger._runs = {run.id: run for run in runs}
            ledger._events = {event.id: event for event in events}
        return ledger


def checked_ledger(ledger: object) -> Ledger:
    if not isinstance(ledger, Ledger):
        raise TypeError(f"ledger is a {type(ledger).__name__}. Pass a tf_idp.Ledger.")
    return ledger


def check(terms: Terms, entries: Collection[Entry]) -> None:
    """Raises unless a ledger with these terms may hold these entries."""
    for each in entries:
        _check_unit(terms.unit, each.unit)
        check_groups(terms.budgets, each.groups)
        if isinstance(each, Run) and each.unit == "person":
            _check_ranking(terms.budgets, budgets_of(each.plan))
    if _own_plan(terms, entries):
        return
    if not terms.is_declared and any(
        isinstance(each, Run) and each.plan.accountant != "rdp" for each in entries
    ):
        raise BudgetExhaustedError(
            "A plan with accountant='pld' has the whole budget to itself. To run several plans, "
            "make a tf_idp.Ledger(groups=, delta=) and calibrate each with after=ledger."
        )
    over = [
        f"{name!r} would reach ε = {spent:.6g} of {group.epsilon:g}"
        for name, group in terms.budgets.items()
        if group.epsilon < math.inf
        and not (spent := _filtered(terms, entries, name)) <= group.epsilon
    ]
    if over:
        more = f"; and so for {len(over) - 5} more groups" if len(over) > 5 else ""
        raise BudgetExhaustedError(
            f"With what has been spent or reserved already, {'; '.join(over[:5])}{more}. "
            "Compiling again or loading older weights gives no budget back. Nor can budgets be "
            "raised once a step has run: weights keep the strictest that they were trained under. "
            "To run several plans, make a tf_idp.Ledger(groups=, delta=) for them all before the "
            "first, and calibrate each with after=ledger."
        )


def check_groups(recorded: Collection[Name], used: Collection[Name]) -> None:
    if set(used) != set(recorded):
        raise PrivacyError(
            f"Got the groups {listed(used)}, but this data's spending is recorded for "
            f"{listed(recorded)}. Regrouping people does not reset what they have spent. Plan "
            "with the recorded groups."
        )


def _check_ranking(recorded: Mapping[Name, Group], used: Mapping[Name, Group]) -> None:
    """A person counts in the strictest group that their records name, or the first of equals."""

    def ranked(groups: Mapping[Name, Group]) -> list[Name]:
        return sorted(groups, key=lambda name: (groups[name].epsilon, groups[name].delta))

    for wanted, found in zip(ranked(recorded), ranked(used), strict=True):
        if wanted != found:
            raise PrivacyError(
                f"The ledger takes {wanted!r} to be stricter than {found!r}, and this plan the "
                "reverse, so someone with records in both would change groups and spend both "
                "budgets. List the groups in the ledger's order, and give none a smaller ε or δ "
                "than a stricter one has: the same part of each lifetime ε will do."
            )


def _check_unit(recorded: str | None, used: str) -> None:
    if recorded not in (None, used):
        raise PrivacyError(
            f"This would protect each {used}, but this data's spending is recorded for each "
            f"{recorded}, and the two do not add up. "
            + ("Pass units=." if used == "record" else "Leave out units=.")
        )


def _is_sole(terms: Terms, entries: Collection[Entry]) -> bool:
    runs = [each for each in entries if isinstance(each, Run) and not each.has_forked]
    return not terms.is_declared and len(runs) == len(entries) == 1


def _own_plan(terms: Terms, entries: Collection[Entry]) -> Run | None:
    """The only entry, if it is a run whose plan gave the ledger its budgets."""
    run = next(iter(entries), None)
    if isinstance(run, Run) and _is_sole(terms, entries) and budgets_of(run.plan) == terms.budgets:
        return run
    return None


def _delta(terms: Terms, first: Entry, name: Name) -> float:
    """The lifetime delta. A group that came with inherited weights has only its plan's."""
    if name in terms.budgets or isinstance(first, Release):
        return terms.budgets.get(name, first.groups[name]).delta or 0.0
    return delta_of(first.plan, name)


def _with(entries: Iterable[Entry], run: Run) -> list[Entry]:
    return list(({each.id: each for each in entries} | {run.id: run}).values())


def _counts(terms: Terms, entries: Iterable[Entry], name: Name) -> frozenset[NoisyCount]:
    groups = [each.get(name) for each in (terms.budgets, *(entry.groups for entry in entries))]
    return frozenset(group.count for group in groups if group and group.count)


def _cost_of(counts: Iterable[NoisyCount]) -> float:
    return math.fsum(count.epsilon for count in counts)


def _divergence(terms: Terms, entries: Collection[Entry], name: Name) -> float:
    """At the group's fixed order."""
    noisy = sum(each.divergence(name, terms.orders[name]) for each in entries)
    return noisy + _cost_of(_counts(terms, entries, name))


def _filtered(terms: Terms, entries: Collection[Entry], name: Name) -> float:
    """A group's ε at its fixed order."""
    counted = _cost_of(_counts(terms, entries, name))
    if not entries or (spent := _divergence(terms, entries, name)) == counted:
        return counted
    return float(epsilon_at(terms.orders[name], spent, terms.budgets[name].delta or 0.0))
