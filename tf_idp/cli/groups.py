"""The options that give groups: flags, or a table."""

import argparse
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tf_idp.privacy.budgets import Group
from tf_idp.privacy.grouping import group_budgets
from tf_idp.storage import numerals
from tf_idp.storage.budget_tables import BudgetTable, read_budgets

_OF_TABLES = ("sheet", "epsilon_column", "id_column", "each_row", "encoding")
_OF_PEOPLE = ("public_counts", "levels", "between", "count_share")


def add_to(parser: argparse.ArgumentParser) -> None:
    source = parser.add_argument_group("groups, from a table or from flags")
    source.add_argument(
        "table",
        nargs="?",
        type=Path,
        metavar="TABLE",
        help="CSV, TSV or xlsx, with the columns group, epsilon, size, or with id, epsilon",
    )
    source.add_argument(
        "--group",
        action="append",
        type=_group,
        metavar="NAME:EPSILON:SIZE[:DELTA]",
        help="one group; repeat it for each. EPSILON may be inf",
    )
    source.add_argument("--sheet", help="the workbook's sheet, if several have budgets")
    source.add_argument("--encoding", help="of a CSV or TSV file, such as cp1252 (default: utf-8)")
    source.add_argument("--epsilon-column", metavar="HEADING", help="if it is not 'epsilon'")
    source.add_argument("--id-column", metavar="HEADING", help="if it is not 'id'")
    source.add_argument("--each-row", choices=["group", "person"], help="if headings leave it open")
    people = parser.add_argument_group("for a table of people, whose groups are counted with noise")
    people.add_argument(
        "--public-counts",
        action="store_true",
        default=None,
        help="declare it public how many chose each budget: exact sizes, at no cost",
    )
    people.add_argument(
        "--levels",
        type=_numbers,
        metavar="E1,E2,...",
        help="the budgets that were on offer (default: a grid with gaps below 3%%)",
    )
    people.add_argument(
        "--between", type=_numbers, metavar="LOW,HIGH", help="the grid's ends (default: 0.01,100)"
    )
    people.add_argument(
        "--count-share",
        type=float,
        metavar="SHARE",
        help="the part of each budget that pays for the count (default: 0.02)",
    )


def given(
    options: argparse.Namespace, counted_by: Callable[[BudgetTable], Any]
) -> dict[str, Group] | None:
    """The groups that the options describe; `None` if they name none.

    `counted_by` sees a table of people before it is counted, and returns the `units` for that.
    """
    if options.table and options.group:
        raise ValueError("Got both a table and --group. Pass only one of the two.")
    if options.table is None:
        _refuse(options, _OF_TABLES + _OF_PEOPLE, "a table")
        groups = dict(options.group or ())
        if len(groups) < len(options.group or ()):
            raise ValueError("Two --group options have the same name. Give each its own.")
        return groups or None
    table = read_budgets(options.table, **_chosen(options, _OF_TABLES))
    if table.groups:
        _refuse(options, _OF_PEOPLE, "a table in which a row is a person")
        return table.groups
    units = counted_by(table)
    groups = group_budgets(table.epsilons, units=units, **_chosen(options, _OF_PEOPLE))[0]
    return {name: dataclasses.replace(group, delta=table.delta) for name, group in groups.items()}


def has_repeats(table: BudgetTable) -> bool:
    """Whether someone has several rows."""
    return table.ids is not None and len(set(table.ids)) < len(table.ids)


def delta_of(groups: Mapping[Any, Group], delta: float | None) -> float:
    """`--delta`, which may be left out if every group has its own."""
    own = [group.delta for group in groups.values() if group.delta]
    if delta is None and len(own) < len(groups):
        raise ValueError("Not every group has a delta. Pass one, such as --delta 1e-6.")
    if delta is not None and len(own) == len(groups) and delta < min(own):
        raise ValueError(
            f"Every group has its own delta, so --delta {delta:g} would not hold for any. Leave it "
            "out, or lower theirs."
        )
    return min(own) if delta is None else delta


def _chosen(options: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _refuse(options: argparse.Namespace, names: tuple[str, ...], needed: str) -> None:
    for name in _chosen(options, names):
        raise ValueError(f"--{name.replace('_', '-')} needs {needed}. Leave it out.")


def _group(text: str) -> tuple[str, Group]:
    name, *numbers = text.split(":")
    try:
        if not name or len(numbers) not in (2, 3):
            raise ValueError("Write NAME:EPSILON:SIZE, such as strict:0.5:30000.")
        epsilon, *delta = (numerals.fraction(each, set()) for each in numbers[::2])
        size = numerals.whole(numbers[1], set())
        return name, Group(epsilon=epsilon, size=size, delta=delta[0] if delta else None)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None


def _numbers(text: str) -> list[float]:
    try:
        return [float(each) for each in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r}: write numbers such as 0.5,4") from None
