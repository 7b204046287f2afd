"""Numbers as people write them in tables. Errors give the cause; callers add the place."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"\+?([1-9]\d{0,2}([.,' ])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,](\d+))?", re.ASCII)
# A decimal fraction, or a whole number with a mark for thousands.
_TWOFOLD = re.compile(r"\+?[1-9]\d{0,2}([.,])\d{3}", re.ASCII)
_INFINITE = {"inf", "+inf", "infinity", "∞", "no protection"}
_NAMES = {".": "point", ",": "comma"}


def decimal_marks(cells: Iterable[Any]) -> set[str]:
    """The marks that some cell can only mean as decimal ones."""
    marks: set[str] = set()
    for cell in cells:
        if isinstance(cell, str):
            for mark in _NAMES:
                if mark not in marks and mark in cell:
                    text = _tidy(cell)
                    if _PLAIN.fullmatch(text) and not _TWOFOLD.fullmatch(text):
                        marks.add(mark)
    return marks


def fraction(cell: Any, marks: set[str]) -> float:
    """A small number, such as ε or δ, in a table whose decimal `marks` are known."""
    if not isinstance(cell, str):
        return _stored(cell)
    text = _tidy(cell)
    if text in _INFINITE:
        return math.inf
    if not _PLAIN.fullmatch(text):
        raise ValueError(f"{_shown(cell)} is not a number. Write one such as 0.5 or 1e-5.")
    twofold = _TWOFOLD.fullmatch(text)
    if twofold and twofold[1] not in (marks or {"."}):
        raise _ambiguous(text, twofold[1])
    value = float(text.replace(",", "."))
    if math.isinf(value):
        raise ValueError(f"{_shown(cell)} is too large. For no protection, write inf.")
    return value


def whole(cell: Any, marks: set[str]) -> int:
    """A count, which may have marks for thousands."""
    if not isinstance(cell, str):
        value = _stored(cell)
    elif grouped := _GROUPED.fullmatch(text := _tidy(cell)):
        digits, mark, decimals = grouped.groups()
        # Unless the table shows otherwise, a point may be a decimal one.
        if _TWOFOLD.fullmatch(text) and mark in (marks or {"."}):
            raise _ambiguous(text, mark)
        value = float(f"{digits.replace(mark, '')}.{decimals or 0}")
    else:
        value = fraction(cell, marks)
    if not value.is_integer():
        raise ValueError(f"{_shown(cell)} is not a whole number. Write one such as 30000.")
    return int(value)


def _stored(cell: Any) -> float:
    """A spreadsheet's typed value."""
    if isinstance(cell, bool) or not isinstance(cell, int | float):
        raise ValueError(
            f"the cell holds a {type(cell).__name__}, not a number. Format the column as numbers, "
            "and enter the value again."
        )
    return float(cell)


def _tidy(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell.replace("−", "-").replace("’", "'"))
    return cell.strip().lower()


def _ambiguous(text: str, mark: str) -> ValueError:
    as_fraction, as_whole = float(text.replace(",", ".")), text.replace(mark, "")
    return ValueError(
        f"{text!r} could mean {as_fraction:g} or {as_whole}. Write {as_whole} without the "
        f"{_NAMES[mark]}, or a fraction with more or fewer than three decimals."
    )


def _shown(cell: Any) -> str:
    return repr(cell if len(str(cell)) <= 30 else f"{str(cell)[:30]}…")
