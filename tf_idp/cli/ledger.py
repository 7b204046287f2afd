"""`tf-idp ledger`."""

import argparse
import functools
from pathlib import Path
from typing import Any

from tf_idp.cli import groups
from tf_idp.cli.parts import Result, add_command
from tf_idp.privacy import encoding, statement
from tf_idp.privacy.budgets import display, strictest_first
from tf_idp.storage.budget_tables import BudgetTable
from tf_idp.storage.ledger import Ledger


def add_to(commands: Any) -> None:
    summary = "create or show a file that records what a data set's groups have spent"
    parser = commands.add_parser("ledger", help=summary, description=f"{summary.capitalize()}.")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    create = add_command(
        actions,
        "create",
        _create,
        "fix the groups and their lifetime budgets in a new file",
        "tf-idp ledger create ledger.json --group a:1:3000 --group b:8:9000 --delta 1e-6",
        "tf-idp ledger create ledger.json consent.xlsx --delta 1e-6 --unit person",
    )
    show = add_command(
        actions, "show", _show, "show what has been spent", "tf-idp ledger show ledger.json"
    )
    for each in create, show:
        each.add_argument("path", type=Path, metavar="LEDGER", help="the ledger's file")
    create.add_argument("--delta", type=float, help="such as 1e-6 (default: the groups' own)")
    create.add_argument(
        "--unit",
        choices=["record", "person"],
        help="person if the data will be used with units= (default: record, if no id repeats)",
    )
    groups.add_to(create)


def _create(options: argparse.Namespace) -> Result:
    if options.path.exists():
        raise ValueError(
            f"{options.path} exists, and a ledger is never replaced. Run tf-idp ledger show."
        )
    chosen = groups.given(options, functools.partial(_counted_by, options))
    if not chosen:
        raise ValueError("There are no groups. Pass a table or --group.")
    delta = groups.delta_of(chosen, options.delta)
    unit = options.unit or "record"
    return _shown(Ledger(options.path, groups=chosen, delta=delta, unit=unit, create=True))


def _counted_by(options: argparse.Namespace, table: BudgetTable) -> Any:
    """The count must protect the ledger's unit, which can never be changed."""
    if options.unit is None and groups.has_repeats(table):
        raise ValueError(
            f"Some identifiers have several rows in {options.table}. Pass --unit person, so that "
            "a budget covers all of someone's rows, or --unit record if it covers only one."
        )
    return table.ids if options.unit == "person" else None


def _show(options: argparse.Namespace) -> Result:
    if not options.path.exists():
        raise ValueError(
            f"There is no ledger at {options.path}. If there was one, restore it: a new one would "
            "forget what was spent. For data that was never used, run tf-idp ledger create."
        )
    return _shown(Ledger(options.path))


def _shown(ledger: Ledger) -> Result:
    spent, budgets = ledger.epsilons(), ledger.groups
    entries = [{"kind": each.kind, "summary": each.summary()} for each in ledger._entries()]
    rows = [("group", "declared size", "lifetime budget", "spent", "delta")]
    for name in strictest_first(budgets):
        group = budgets[name]
        figures = f"{group.epsilon:g}", statement.rounded_up(spent[name]), f"{group.delta:g}"
        rows.append((display(name), f"{group.size:,}", *figures))
    charges = "\n".join(f"- {each['summary']}" for each in entries)
    words = [
        f"Ledger: unit {ledger.unit}",
        statement.table(rows),
        f"Charged:\n{charges}" if charges else "No use of the data has been charged.",
    ]
    data = [
        {
            "name": encoding.from_name(name),
            "size": group.size,
            "budget": encoding.from_float(group.epsilon),
            "spent": encoding.from_float(spent[name]),
            "delta": group.delta,
        }
        for name, group in budgets.items()
    ]
    return Result("\n\n".join(words), {"unit": ledger.unit, "groups": data, "entries": entries})
