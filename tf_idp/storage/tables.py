"""Reads CSV, TSV and xlsx files as people save them, into a header and numbered rows."""

import csv
import dataclasses
import functools
import io
import itertools
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tf_idp.privacy import limits
from tf_idp.privacy.budgets import listed
from tf_idp.storage.reading import read_limited

Row = tuple[int, Sequence[Any]]  # Its number, as a spreadsheet shows it, and its cells.
# How much a row looks like the header; 0 if it cannot be.
Rating = Callable[[Sequence[Any]], int]

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # Rows that are not empty.
_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


@dataclasses.dataclass(frozen=True)
class Table:
    """The rows below a header, without empty ones. Each is at least as long as the header."""

    header: Sequence[Any]
    header_number: int
    rows: Iterator[Row]


def read_table(path: Path, rating: Rating, sheet: str | None, encoding: str) -> Table | None:
    """The table under the row that `rating` likes best; `None` if it likes none."""
    content = read_limited(path, limits.TABLE_BYTES)
    if not content:
        raise ValueError(f"{path} is empty. Save or export the table again.")
    if content.startswith(_OLD_EXCEL):
        raise ValueError(f"{path} is an xls file, or has a password. Save it as xlsx or CSV.")
    if content.startswith(_ZIP):
        return _from_workbook(path, content, rating, sheet)
    if sheet is not None:
        raise ValueError(f"{path} is a text file, so it has no sheet {sheet!r}. Leave that out.")
    return _from_text(path, _decoded(path, content, encoding), rating)


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _decoded(path: Path, content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except (UnicodeError, LookupError):
        raise ValueError(
            f"{path} cannot be read as {encoding}. Name its encoding with encoding=, such as "
            "'cp1252' or 'utf-16', or save it as UTF-8."
        ) from None


def _from_text(path: Path, text: str, rating: Rating) -> Table | None:
    def rows(separator: str, strict: bool) -> Iterator[Row]:
        lines, number = io.StringIO(text if strict else text[: 2**20], newline=""), 0
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        try:
            for number, cells in enumerate(reader, 1):
                if "".join(cells).strip():
                    yield number, cells
        except csv.Error as error:
            if strict:
                raise ValueError(
                    f"{path}, row {number + 1}: {error}. Check the quotation marks there."
                ) from None

    headers = {separator: _header(rows(separator, False), rating) for separator in _SEPARATORS}
    separator = max(headers, key=lambda each: (headers[each][0], len(headers[each][2])))
    score, start, header = headers[separator]
    if len(header) == 1:
        separator = ";"  # In a lone column, a comma is part of a number.
    return _below(start, header, rows(separator, True), path) if score else None


def _from_workbook(path: Path, content: bytes, rating: Rating, sheet: str | None) -> Table | None:
    sheets = _sheets(path, content)
    if sheet is not None and sheet not in sheets:
        raise ValueError(f"{path} has no sheet {sheet!r}. Choose one of {listed(sheets)}.")
    headers = {name: _header(sheets[name](), rating) for name in sheets if sheet in (None, name)}
    found = [name for name, (score, _, _) in headers.items() if score]
    if len(found) > 1:
        raise ValueError(f"{path} has a table on each of {listed(found)}. Choose one with sheet=.")
    return _below(*headers[found[0]][1:], sheets[found[0]](), None) if found else None


def _sheets(path: Path, content: bytes) -> dict[str, Callable[[], Iterator[Row]]]:
    try:
        import openpyxl
    except ImportError:
        raise ImportError(
            'Reading xlsx needs openpyxl. Run pip install "tf-idp[xlsx]", or save the file as CSV.'
        ) from None
    damaged = f"{path} is damaged, or is no xlsx file. Save it again as xlsx or CSV."

    def rows(worksheet: Any) -> Iterator[Row]:
        worksheet.reset_dimensions()  # Some programs write wrong ones, which would hide rows.
        try:
            for number, cells in enumerate(worksheet.iter_rows(values_only=True), 1):
                if not all(map(is_empty, cells)):
                    yield number, cells
        except Exception as error:
            raise ValueError(damaged) from error

    try:
        unpacked = sum(each.file_size for each in zipfile.ZipFile(io.BytesIO(content)).infolist())
        if unpacked <= limits.TABLE_BYTES:
            with warnings.catch_warnings(action="ignore"):  # They concern styles.
                book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        raise ValueError(damaged) from error
    limits.require(f"{path}'s unpacked size", unpacked, limits.TABLE_BYTES, "Save it as CSV.")
    return {each.title: functools.partial(rows, each) for each in book.worksheets}


def _header(rows: Iterable[Row], rating: Rating) -> tuple[int, int, Sequence[Any]]:
    """The rating, number and cells of the first of the best rows."""
    rated = ((rating(cells), n, cells) for n, cells in itertools.islice(rows, _HEADER_WITHIN))
    return max(rated, key=lambda each: each[0], default=(0, 0, ()))


def _below(start: int, header: Sequence[Any], rows: Iterable[Row], text: Path | None) -> Table:
    """In a `text` file, a cell beyond the header means that a separator has split another."""
    width = max(index for index, cell in enumerate(header, 1) if not is_empty(cell))

    def checked() -> Iterator[Row]:
        for number, cells in rows:
            if number <= start or cells == header:
                continue
            if text and len(cells) > width and not all(map(is_empty, cells[width:])):
                raise ValueError(
                    f"{text}, row {number}, column {len(cells)}: there are more cells than "
                    "headings. Put a value that has a comma in quotation marks, or add a heading."
                )
            yield number, cells if len(cells) >= width else [*cells, *[None] * (width - len(cells))]

    return Table(header[:width], start, checked())
