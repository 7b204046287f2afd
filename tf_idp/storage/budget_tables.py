"""Budgets from a table: one row a group, or one row a person."""

import dataclasses
import functools
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tf_idp.privacy import arguments, limits
from tf_idp.privacy.budgets import Group, label_key
from tf_idp.privacy.grouping import name_of
from tf_idp.privacy.orders import Floats
from tf_idp.storage import numerals
from tf_idp.storage.tables import Table, is_empty, read_table

T = TypeVar("T")

_HEADINGS = {
    "epsilon": r"(privacy )?(epsilons?|eps|ε|budgets?)( epsilon| ε)?",
    "delta": r"(.* )?(delta|δ)( .*)?",
    "size": r"(declared |group )?size|count|n|(number of )?(records|people|persons|patients)",
    "group": r"(privacy )?group( ?name| ?id)?|name",
    "id": r"id|(?!group )(.* id|(person|patient|user|customer|subject|participant)(id)?)|unit",
}
_TOTAL = re.compile(r"(grand )?totals?|sum|average|mean")
_EMPTY_BUDGET = "the budget is empty. Enter one, or inf for no protection."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BudgetTable:
    """What `read_budgets` found, in the order of the rows.

    Attributes:
        epsilons: Each row's budget.
        groups: If one row is a group, the groups, for `calibrate`. Else `None`.
        ids: If one row is a person or a record, the identifiers, as text. `None` without any.
        delta: If one row is a person or a record, and there is a column for δ, its one value.
    """

    epsilons: Floats
    groups: dict[str, Group] | None = None
    ids: NDArray[np.object_] | None = None
    delta: float | None = None

    def __repr__(self) -> str:
        return f"BudgetTable(groups={self.groups})" if self.groups else "BudgetTable(by person)"


def read_budgets(
    path: str | os.PathLike[str],
    *,
    sheet: str | None = None,
    epsilon_column: str | None = None,
    id_column: str | None = None,
    each_row: str | None = None,
    encoding: str = "utf-8",
) -> BudgetTable:
    """Reads a CSV, TSV or xlsx table of budgets.

    Args:
        path: The file. Its columns are found by their headings: `epsilon`, and for groups `size`
            and optionally `group` and `delta`, or for people optionally `id`.
        sheet: The sheet of a workbook in which several have budgets.
        epsilon_column: The heading of the budgets, if it is another.
        id_column: The heading of the identifiers, if it is another.
        each_row: `"group"` or `"person"`, where the headings leave that open.
        encoding: That of a CSV or TSV file, by Python's name for it.

    Raises:
        ValueError: A cell is empty, ambiguous or no number. The message names row and column.
    """
    if each_row not in (None, "group", "person"):
        raise ValueError(f"each_row is {each_row!r}. Pass 'group' or 'person'.")
    path = Path(path)
    chosen = {"epsilon": epsilon_column, "id": id_column}
    roles = functools.partial(_roles, {role: name for role, name in chosen.items() if name})

    def rating(cells: Sequence[Any]) -> int:
        found = roles(cells)
        # A title may read "Budgets", but it stands alone in its row.
        return len(found) + sum(not is_empty(c) for c in cells) if "epsilon" in found else 0

    table = read_table(path, rating, sheet, encoding)
    if table is None:
        raise ValueError(
            f"{path} has no column headed {epsilon_column or 'epsilon'!r}. Add a row of headings, "
            "or name the column of budgets with epsilon_column=."
        )
    columns = _Columns(path, table, roles(table.header))
    if id_column and "id" not in columns.cells:
        raise ValueError(f"{path} has no column headed {id_column!r}. Check id_column.")
    return (_groups if (each_row or _kind(columns)) == "group" else _people)(columns)


def _roles(chosen: dict[str, str], header: Sequence[Any]) -> dict[str, list[int]]:
    """For each role that some heading suits, the columns' indices."""
    found: dict[str, list[int]] = {}
    for index, cell in enumerate(header):
        if isinstance(cell, str) and len(cell) < 100:
            suited = [role for role, name in chosen.items() if _plain(name) == _plain(cell)]
            bare = _plain(re.sub(r"\(.*?\)|\[.*?\]", "", cell))
            suited += [r for r in _HEADINGS if r not in chosen and re.fullmatch(_HEADINGS[r], bare)]
            if suited:
                found.setdefault(suited[0], []).append(index)
    return found


def _plain(heading: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", heading).casefold()))


class _Columns:
    """The cells of the columns that have a role, and errors that name a cell's place."""

    def __init__(self, path: Path, table: Table, roles: dict[str, list[int]]) -> None:
        self.path, self._header, self._roles = path, table.header, roles
        self.cells: dict[str, list[Any]] = {role: [] for role in roles}
        self.numbers: list[int] = []
        self.header_number = table.header_number
        self.is_lone = sum(not is_empty(cell) for cell in table.header) == 1
        wanted = [(self.cells[role], indices[0]) for role, indices in roles.items()]
        for number, row in table.rows:
            self.numbers.append(number)
            for column, index in wanted:
                column.append(row[index])
        if not self.numbers:
            raise ValueError(
                f"{path} has headings but no rows. Add a row for each group or person."
            )
        if len(self.numbers) > 1 and any(_TOTAL.fullmatch(_plain(str(cell))) for cell in row):
            raise ValueError(f"{path}, row {number}: this looks like a row of totals. Remove it.")
        numeric = (
            cell for role in ("epsilon", "delta", "size") for cell in self.cells.get(role, ())
        )
        self.marks = numerals.decimal_marks(numeric)

    def parsed(self, role: str, parse: Callable[[Any], T]) -> list[T]:
        if len(self._roles[role]) > 1:
            first, second = (self._header[index] for index in self._roles[role][:2])
            option = f", or choose one with {role}_column=" if role in ("epsilon", "id") else ""
            raise ValueError(
                f"{self.path}: the columns {first!r} and {second!r} could both be the {role}. "
                f"Rename one{option}."
            )
        values: list[T] = []
        try:
            values.extend(map(functools.lru_cache(1024, typed=True)(parse), self.cells[role]))
        except ValueError as error:
            raise self.error(role, len(values), str(error)) from None
        return values

    def error(self, role: str, index: int, cause: str) -> ValueError:
        heading = self._header[self._roles[role][0]].strip()
        return ValueError(f"{self.path}, row {self.numbers[index]}, column {heading!r}: {cause}")

    def epsilon(self, cell: Any) -> float:
        if is_empty(cell):
            raise ValueError(_EMPTY_BUDGET)
        value = numerals.fraction(cell, self.marks)
        if not value > 0:
            raise ValueError(f"the budget is {value:g}. Enter one above 0, or remove the row.")
        return value

    def delta(self, cell: Any) -> float | None:
        return None if is_empty(cell) else arguments.delta("δ", numerals.fraction(cell, self.marks))

    def size(self, cell: Any) -> int:
        if is_empty(cell):
            raise ValueError("the size is empty. Enter the group's number of records.")
        return arguments.count("the size", numerals.whole(cell, self.marks))


def _text(cell: Any) -> str:
    if is_empty(cell):
        raise ValueError("the cell is empty. Fill it in.")
    text = (label_key(cell) or str(cell)).strip().strip("\0")
    # pandas writes the whole numbers of a column with gaps as 101.0.
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def _kind(columns: _Columns) -> str:
    """Whether a row is a group or a person."""
    cells = columns.cells
    if "size" in cells and "id" in cells:
        doubt = "has both sizes and identifiers"
    elif "size" in cells:
        return "group"
    elif "id" in cells or len(set(cells.get("group", ()))) < len(columns.numbers):
        return "person"
    else:
        doubt = "has a different name in each row, but no column headed 'size' or 'id'"
    raise ValueError(
        f"{columns.path} {doubt}, so a row could be a group or a person. Mend the headings, or "
        "say which with each_row=."
    )


def _groups(columns: _Columns) -> BudgetTable:
    if "size" not in columns.cells:
        raise ValueError(f"{columns.path} has no column headed 'size'. Give each group's size.")
    remedy = "If a row is a person, say so with each_row=."
    limits.require("The number of groups", len(columns.numbers), limits.GROUPS, remedy)
    epsilons = columns.parsed("epsilon", columns.epsilon)
    sizes = columns.parsed("size", columns.size)
    deltas = columns.parsed("delta", columns.delta) if "delta" in columns.cells else None
    naming = next(role for role in ("group", "id", "epsilon") if role in columns.cells)
    names = list(map(name_of, epsilons)) if naming == "epsilon" else columns.parsed(naming, _text)
    groups: dict[str, Group] = {}
    for index, name in enumerate(names):
        if name in groups:
            first = columns.numbers[names.index(name)]
            raise columns.error(naming, index, f"row {first} has this group too. List it once.")
        delta = deltas[index] if deltas else None
        groups[name] = Group(epsilon=epsilons[index], size=sizes[index], delta=delta)
    return BudgetTable(np.array(epsilons), groups=groups)


def _people(columns: _Columns) -> BudgetTable:
    epsilons = np.array(columns.parsed("epsilon", columns.epsilon))
    gaps = np.flatnonzero(np.diff(columns.numbers, prepend=columns.header_number) > 1)
    if columns.is_lone and len(gaps):  # Skipping it would give the later budgets to other people.
        columns.numbers[gaps[0]] = columns.header_number + gaps[0] + 1
        raise columns.error("epsilon", gaps[0], _EMPTY_BUDGET)
    ids = np.array(columns.parsed("id", _text), object) if "id" in columns.cells else None
    deltas = columns.parsed("delta", columns.delta) if "delta" in columns.cells else [None]
    for index, delta in enumerate(deltas):
        if delta != deltas[0]:
            cause = "people's δ differ, but only ε can be personal. Give all the smallest."
            raise columns.error("delta", index, cause)
    return BudgetTable(epsilons, ids=ids, delta=deltas[0])
