"""The public `Ledger`, in memory or in a file.

Claim: at every moment the file covers each step that any process has run, and holds no more than
the budgets allow.

Argument: a process runs a step only within a reservation that it has written to the file. It writes
under the file's lock, after reading what all others have charged or reserved, and only if the sum
fits. The file is replaced whole and flushed, so a kill leaves the old or the new one. Only its
holder shortens a reservation, and never below the steps it took. A dead holder's reservation is
charged in full; mistaking a live holder for a dead one can therefore only charge too much.
"""

import contextlib
import dataclasses
import os
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tf_idp.privacy import ledger as memory
from tf_idp.privacy.allowance import Allowance
from tf_idp.privacy.budgets import Group, Name, listed
from tf_idp.privacy.errors import BudgetExhaustedError, PrivacyError, PrivacyWarning
from tf_idp.privacy.events import Entry, Event
from tf_idp.privacy.ledger import LOCK
from tf_idp.privacy.runs import Run, new_id
from tf_idp.storage import ledger_file
from tf_idp.storage.files import write_atomically

# A reservation lasts this many times as long as writing it took, unless that is more than this
# share of the plan. A crash forfeits what is left of it.
_WORK_PER_WRITE, _MOST_RESERVED = 100, 0.05


class Ledger(memory.Ledger):
    """What one data set's groups have spent of their lifetime budgets.

    Give the same ledger to all that touches the data, and calibrate with `after=ledger`. A run that
    would take a group over its lifetime budget is refused before its first step.

    Args:
        path: The file that keeps it, which several processes may share. Steps are reserved there
            before they run. Without a path, the ledger lives in this process.
        groups: Name to `Group`, with the lifetime budgets. In memory they default to those of the
            first plan that takes a step. For an existing file they must be the recorded ones.
        delta: The delta of each group that has none of its own.
        unit: `"record"`, or `"person"` for data that is used with `units=`. A new file defaults to
            `"record"`, and a ledger in memory to the unit of its first use.
        create: Whether to create the file if it is missing. An existing one is never reset.

    Raises:
        FileNotFoundError: There is no such file, and `create` is false.
        ValueError: The file is damaged.
        PrivacyError: It was created with other groups, budgets or another unit.
    """

    def __new__(cls, path: Any = None, **_: Any) -> "Ledger":
        return super().__new__(cls if path is None else _FileLedger)

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        groups: Mapping[Any, Group] | None = None,
        delta: float | None = None,
        unit: str | None = None,
        create: bool = False,
    ) -> None:
        if create and (path is None or groups is None):
            raise ValueError("create=True needs a path, groups= and delta=. Pass them too.")
        if not isinstance(path, str | os.PathLike | None):
            raise TypeError(f"path is a {type(path).__name__}. Pass groups by keyword: groups=.")
        super().__init__(groups=groups, delta=delta, unit=unit)
        if isinstance(self, _FileLedger) and path is not None:
            self._attach(Path(path).expanduser(), create)


@dataclasses.dataclass
class _Hold:
    """This process's hold on a run that it is training.

    Attributes:
        reserved: The run as the file has it, with the steps that were reserved ahead.
        last: When the last reservation was written, and at which step.
    """

    holder: str
    lock: Any
    reserved: Run
    last: tuple[float, int] | None = None


class _FileLedger(Ledger):
    _is_in_file = True

    def _attach(self, path: Path, create: bool) -> None:
        if re.match(r"\w{2,}:/", path.as_posix()):
            raise ValueError(f"{path} is no local path. A ledger needs a file system with locks.")
        asked, self._path = self._terms, path.resolve()
        self._id, self._process, self._write_seconds = "", os.getpid(), 0.0
        self._content: bytes | None = None
        self._holds: dict[str, _Hold] = {}  # By run.
        self._claims: dict[str, Run] = {}  # Others' reservations, by holder.
        self._interrupted: list[str] = []
        if create and not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with ledger_file.lock(self._path):
                if not self._path.exists():
                    self._terms = dataclasses.replace(asked, unit=asked.unit or "record")
                    self._id, self._terms = new_id(), self._terms.with_orders()
                    self._write()
        self._refresh()
        if asked.budgets:
            memory.check_groups(self._terms.budgets, asked.budgets)
        changed = [
            name
            for name, group in asked.budgets.items()
            if (group.epsilon, group.delta) != _limits(self._terms.budgets[name])
        ]
        if changed or asked.unit not in (None, self.unit):
            what = f"other budgets for {listed(changed)}" if changed else f"the unit {self.unit!r}"
            raise PrivacyError(
                f"The ledger at {path} was created with {what}, and its terms cannot change. Open "
                "it as tf_idp.Ledger(path), and plan with ledger.groups."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, (self._path,)

    def __repr__(self) -> str:
        return super().__repr__().replace("(", f"({str(self._path)!r}, ", 1)

    def _entries(self) -> list[Entry]:
        runs = dict(self._runs)
        for claim in self._claims.values():
            if claim.steps:
                runs[claim.id] = runs.get(claim.id, claim).merged(claim)
        return [*self._events.values(), *runs.values()]

    def _commitments(self) -> list[Entry]:
        """A run that another process is training keeps the room for its whole plan."""
        entries = {each.id: each for each in self._entries()}
        for claim in self._claims.values():
            known = entries.get(claim.id)
            entries[claim.id] = (known if isinstance(known, Run) else claim).finished()
        return list(entries.values())

    def _allowances(self) -> dict[Name, Allowance]:
        with LOCK:
            self._refresh()
            with self._transaction() if self._claims else contextlib.nullcontext():
                return super()._allowances()

    def _open(self, run: Run, *, may_adopt: bool) -> str:
        with LOCK:
            self._leave_to_parent()
            if run.id in self._holds:
                return super()._open(run, may_adopt=False)
            with self._transaction():
                lost = [self._runs[key] for key in self._interrupted if key in self._runs]
                lost = [each for each in lost if may_adopt and each.plan == run.plan]
                found = self._runs.get(run.id, lost[0] if lost else run)
                if found.steps < found.plan.steps:
                    self._hold(found)
        if found.id != run.id:
            warnings.warn(
                f"The ledger has an interrupted run of this plan, whose first {found.steps:,} of "
                f"{found.plan.steps:,} steps stay charged. Training goes on from there. If that "
                "run left a checkpoint, load it first.",
                PrivacyWarning,
                stacklevel=4,
            )
        return found.id

    def _charge(self, run: Run, stretch: str) -> None:
        with LOCK:
            self._leave_to_parent()
            if run.seeded:
                raise PrivacyError(_SEEDED)
            if run.id not in self._cleared:
                self._cleared.clear()  # This step may take room that other runs counted on.
            hold = self._holds.get(run.id)
            reserved = hold.reserved.stretches.get(stretch, range(0)) if hold else range(0)
            if run.stretches[stretch].stop > reserved.stop:
                self._reserve(run, stretch)
            self._runs[run.id] = self._runs.get(run.id, run).merged(run)
            if run.steps >= run.plan.steps:
                self._close(run.id, interrupted=False)

    def _spend(self, event: Event) -> None:
        with LOCK:
            try:
                with self._transaction():
                    self._shorten()
                    super()._spend(event)
            except BaseException:
                self._events.pop(event.id, None)  # If it reached the file, it is read back.
                raise

    def _absorb(self, other: memory.Ledger) -> None:
        """Refuses what would leave the file, which is for life, unfit for use."""
        with LOCK:
            if other is self or not (other._runs or other._events):
                return
            for entry in [*other._events.values(), *other._runs.values()]:
                memory.check_groups(self._terms.budgets, entry.groups)
                self._require_unit(entry.unit)
                if isinstance(entry, Run) and entry.seeded:
                    raise PrivacyError(_SEEDED)
            if self._terms.met(other._terms) != self._terms:
                raise PrivacyError(
                    f"These weights were trained under lower budgets than those of {self._path}, "
                    "and they keep them. Train with the ledger from the first step on."
                )
            with self._transaction():
                self._require_room_for(other)
                super()._absorb(other)

    def _require_room_for(self, other: memory.Ledger) -> None:
        joined = {each.id: each for each in self._entries()}
        for entry in [*other._events.values(), *other._runs.values()]:
            known = joined.setdefault(entry.id, entry)
            if isinstance(known, Run) and isinstance(entry, Run):
                joined[entry.id] = known.merged(entry)
        if (entries := list(joined.values())) == self._entries():
            return
        self._shorten()
        try:
            memory.check(self._terms, entries)
        except BudgetExhaustedError as error:
            raise BudgetExhaustedError(
                f"These weights have spending that {self._path} has not seen and has no room for, "
                "so it was left as it is. If they were trained on this data, its budgets are "
                "overspent: use it no more. If on other data, copy them into a new model with "
                "set_weights."
            ) from error

    def _settle(self) -> None:
        with LOCK:
            self._leave_to_parent()
            if self._holds:
                with self._transaction():
                    self._shorten()

    def _close(self, run_id: str, *, interrupted: bool) -> None:
        with LOCK:
            self._leave_to_parent()
            if hold := self._holds.pop(run_id, None):
                self._content = None
                try:
                    with self._transaction():
                        self._claims.pop(hold.holder, None)
                        self._note(run_id, interrupted)
                finally:
                    ledger_file.free(hold.lock)

    def _hold(self, run: Run) -> _Hold:
        if any(claim.id == run.id for claim in self._claims.values()):
            raise PrivacyError(
                "Another process, or another Ledger object, is training this very run. Wait for "
                "it, or end it and resume from its checkpoint."
            )
        super()._open(run, may_adopt=False)
        lock = ledger_file.lock(self._path, holder := new_id())
        lock.acquire()
        self._holds[run.id] = _Hold(holder, lock, run)
        self._note(run.id, False)
        return self._holds[run.id]

    def _reserve(self, run: Run, stretch: str) -> None:
        """Writes `run`'s newest step to the file, and some that follow."""
        began, before = time.monotonic(), self._runs.get(run.id, run.restarted())
        try:
            with self._transaction():
                if self._runs.get(run.id, before).steps != before.steps:
                    raise PrivacyError(
                        "Another process has trained this run meanwhile. Load its checkpoint."
                    )
                hold = self._holds.get(run.id) or self._hold(before)
                steps = self._stride(hold, run, began)
                # The last step brings the correction, which an earlier crash must not forfeit.
                stop = min(run.steps - 1 + steps, max(run.steps, run.plan.steps - 1))
                ahead = run.extended(stretch, stop)
                self._shorten()
                if run.id not in self._cleared:
                    entries = {each.id: each for each in self._entries()} | {run.id: ahead}
                    memory.check(self._terms, entries.values())
                hold.reserved, hold.last = ahead, (began, run.steps)
        except BaseException:
            self._shorten()  # What may not have reached the disk must not be relied on.
            raise
        self._write_seconds = time.monotonic() - began

    def _stride(self, hold: _Hold, run: Run, now: float) -> int:
        if hold.last is None:
            return 1
        pace = (run.steps - hold.last[1]) / max(now - hold.last[0] - self._write_seconds, 1e-9)
        wanted = _WORK_PER_WRITE * self._write_seconds * pace
        return max(1, int(min(wanted, _MOST_RESERVED * run.plan.steps)))

    def _shorten(self) -> None:
        """Cuts this process's reservations back to the steps it took."""
        for run_id, hold in self._holds.items():
            hold.reserved = self._runs.get(run_id, hold.reserved.restarted())

    def _note(self, run_id: str, interrupted: bool) -> None:
        run = self._runs.get(run_id)
        is_resumable = interrupted and run is not None and run.steps < run.plan.steps
        others = [key for key in self._interrupted if key != run_id]
        self._interrupted = [*others, run_id] if is_resumable else others

    def _leave_to_parent(self) -> None:
        """A forked process has no part in its parent's reservations."""
        if self._process != os.getpid():
            _INHERITED.append(self._holds)
            self._process, self._holds, self._content = os.getpid(), {}, None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with LOCK:
            self._refresh()  # Before a lock file is made beside a ledger that is gone.
            with ledger_file.lock(self._path).acquire(poll_interval=0.005):
                self._refresh()
                for holder, claim in list(self._claims.items()):
                    if not ledger_file.is_alive(self._path, holder):
                        del self._claims[holder]
                        if claim.steps:
                            self._runs[claim.id] = self._runs.get(claim.id, claim).merged(claim)
                        self._note(claim.id, True)
                        self._cleared.clear()
                try:
                    yield
                    self._write()
                except BaseException:
                    self._content = None
                    raise

    def _refresh(self) -> None:
        with LOCK:
            self._leave_to_parent()
            content = ledger_file.read(self._path)
            if content == self._content:
                return
            body = ledger_file.parse(content, self._path)
            if self._id not in ("", body["id"]):
                raise PrivacyError(
                    f"The ledger at {self._path} was replaced by another while in use. Restore it."
                )
            stored = memory.Ledger._from_data(body["ledger"], self)
            known = {run.id: run for run in self._claims.values()} | stored._runs
            ours = {hold.holder for hold in self._holds.values()}
            self._claims = {
                holder: Run.from_data(data, known)
                for holder, data in body["reserved"].items()
                if holder not in ours
            }
            self._id, self._terms, self._interrupted = (
                body["id"],
                stored._terms,
                body["interrupted"],
            )
            # The file's order first. Whatever an older copy of it lacks is written back.
            self._runs = stored._runs | self._runs
            self._events = stored._events | self._events
            memory.Ledger._absorb(self, stored)
            self._cleared.clear()
            self._content = content

    def _write(self) -> None:
        reserved = self._claims | {hold.holder: hold.reserved for hold in self._holds.values()}
        content = ledger_file.encode(
            {
                "id": self._id,
                "ledger": self._to_data(),
                "reserved": {holder: run.to_data() for holder, run in reserved.items()},
                "interrupted": self._interrupted,
            }
        )
        if content != self._content:
            write_atomically(self._path, content)
            self._content = content


def _limits(group: Group) -> tuple[float, float | None]:
    return group.epsilon, group.delta


_SEEDED = (
    "A run with seed= is not private, and would void a ledger file's guarantee for good. Debug "
    "with ledger=tf_idp.Ledger(), on public or made-up data."
)
# Locks that came through a fork. Dropping one could free it for the parent too.
_INHERITED: list[Any] = []
