"""What can be certified for a ledger's entries.

When to stop, and what to run next, may have depended on earlier results. Only what was fixed
beforehand can be certified, so the steps actually taken do not lower the figure: it is the whole
plan's ε for one run, and the lifetime budgets for more.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tf_idp.privacy import statement
from tf_idp.privacy.budgets import Name
from tf_idp.privacy.events import Entry, Release, Search
from tf_idp.privacy.plan import guarantees, plan_to_data
from tf_idp.privacy.runs import Run
from tf_idp.privacy.terms import Terms

_NOT_PRIVATE = f"Privacy statement\n\n{statement.NOT_PRIVATE}\n"
_SEARCHED = (
    "Of a search, only the best trial is covered. How many trials ran, and all about the others, "
    "must stay as secret as the data."
)


def of_run(run: Run) -> tuple[str, dict[str, Any]]:
    rows = guarantees(run.plan)
    how: dict[str, Any] = {
        "unit": run.unit,
        "accountant": run.plan.accountant,
        "secure": run.secure,
    }
    data = statement.to_data(rows, [plan_to_data(run.plan)], seeded=run.seeded, **how)
    if run.seeded:
        return _NOT_PRIVATE, data
    notes = statement.correction_notes([run.plan])
    return statement.in_words(rows, run.plan.steps, notes, **how), data


def of_lifetime(
    terms: Terms, entries: Sequence[Entry], counted: Mapping[Name, float]
) -> tuple[str, dict[str, Any]]:
    """`counted` is each group's cost of noisy counts."""
    rows = [
        statement.Guarantee(
            name,
            group.size,
            group.epsilon,
            group.epsilon,
            group.delta or 0.0,
            count_epsilon=counted[name],
            order=terms.orders.get(name),
        )
        for name, group in terms.budgets.items()
    ]
    unit = terms.unit or "record"
    trained = [each for each in entries if not isinstance(each, Release)]
    seeded = any(isinstance(each, Run) and each.seeded for each in entries)
    secure = bool(trained) and all(each.secure for each in trained)
    plans = [plan_to_data(each.plan) for each in trained]
    data = statement.to_data(rows, plans, unit=unit, seeded=seeded, secure=secure)
    data["entries"] = [{"kind": each.kind, "summary": each.summary()} for each in entries]
    if seeded:
        return _NOT_PRIVATE, data
    notes = [
        "The figures are lifetime budgets, which cover several runs together. Charged so far: "
        f"{'; '.join(each.summary() for each in entries) or 'nothing'}.",
        *statement.correction_notes([each.plan for each in trained]),
        *([_SEARCHED] if any(isinstance(each, Search) for each in entries) else []),
    ]
    steps = sum(max(e.plan.steps, e.steps if isinstance(e, Run) else 0) for e in trained)
    return statement.in_words(
        rows, steps, notes, unit=unit, secure=secure, covers_ledger=True
    ), data
