import datetime
import math
import sys

import openpyxl
import pytest

from tf_idp import Group, read_budgets

CLEAN = "group,epsilon,size,delta\nZoë,0.5,1000,1e-5\nopen,inf,30000,\n"
GROUPS = {
    "Zoë": Group(epsilon=0.5, size=1000, delta=1e-5),
    "open": Group(epsilon=math.inf, size=30_000),
}


@pytest.fixture
def read(tmp_path):
    def read(content, saved_as="utf-8", **options):
        path = tmp_path / "budgets"
        if isinstance(content, dict):
            book = openpyxl.Workbook()
            for title, rows in content.items():
                sheet = book.create_sheet(title)
                for row in rows:
                    sheet.append(row)
            book.save(path)
        else:
            path.write_bytes(content.encode(saved_as) if isinstance(content, str) else content)
        return read_budgets(path, **options)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf_8_is_read_with_and_without_its_mark(read, encoding):
    assert read(CLEAN.replace("\n", "\r\n"), encoding).groups == GROUPS


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("utf-16", "Zoë"),
        ("cp1252", "Zoë"),
        ("cp1250", "přísný"),
        ("cp1251", "строгий"),
        ("shift_jis", "厳格"),
        ("gbk", "严格"),
    ],
)
def test_another_encoding_is_read_once_it_is_named(read, encoding, name):
    text = CLEAN.replace("Zoë", name)
    with pytest.raises(ValueError, match=r"cannot be read as utf-8.*encoding="):
        read(text, encoding)
    assert list(read(text, encoding, encoding=encoding).groups) == [name, "open"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", "\r"),
        "Budgets\nExported 1,2; 2026\n\n" + CLEAN.replace("\nopen", "\n,,,\n\nopen"),
        "sep=;\nGROUP;Epsilon;SIZE;Delta\nZoë;0,5;1.000;1,0E-05\nopen;INF;30.000\n",
        'Name, Privacy budget (ε), Count, δ\n"Zoë", .5, "1,000", 0.00001\nopen, ∞, "30,000.00",\n',
        ",size,note,delta,ε,group,\n,1 000,x,1e-5,5e-1,Zoë,\n,30’000,,,No protection,open,\n",
        CLEAN.replace("\nopen", "\ngroup,epsilon,size,delta\nopen"),
    ],
    ids=["tabs", "returns", "title", "german", "words", "shuffled", "header twice"],
)
def test_a_table_as_people_save_it_gives_the_clean_result(read, text):
    assert read(text).groups == GROUPS


@pytest.mark.parametrize(
    "size", ["1,250,000", "1.250.000,00", "12,50,000", "1.25E+06", "1250000.0"]
)
def test_large_sizes(read, size):
    assert read(f"group;epsilon;size\n7.0;1;{size}").groups["7"].size == 1_250_000


def test_a_workbook(read):
    rows = [["Budgets"], [], ["Group", "Epsilon", "Size", "Delta"], ["Zoë", 0.5, "1,000", 1e-5]]
    sheets = {"Notes": [["Read me"]], "2026": [*rows, [], ["open", "inf", 30_000]]}
    assert read(sheets).groups == GROUPS
    sheets["2025"] = rows
    assert list(read(sheets, sheet="2025").groups) == ["Zoë"]
    with pytest.raises(ValueError, match="a table on each of '2026', '2025'"):
        read(sheets)
    with pytest.raises(ValueError, match="no sheet '2024'"):
        read(sheets, sheet="2024")


def test_people_keep_their_order_and_identifiers(read):
    table = read("Patient ID;epsilon;delta\n007;1,025;1e-6\nb;0,5;1e-6\n007;4;1e-6\n")
    assert (table.groups, table.delta) == (None, 1e-6)
    assert (table.ids.tolist(), table.epsilons.tolist()) == (["007", "b", "007"], [1.025, 0.5, 4])
    assert "007" not in repr(table)
    assert read("epsilon\n0,5\n2\n").epsilons.tolist() == [0.5, 2]
    chosen = read("SEQN,consent,epsilon\n1,2,3\n", id_column="seqn", epsilon_column="Consent")
    assert (chosen.ids.tolist(), chosen.epsilons.tolist()) == (["1"], [2])
    assert read("name,epsilon\na,1\nb,2\n", each_row="person").groups is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": [["epsilon"], [datetime.date(2026, 5, 1)]]}, "row 2.* holds a datetime"),
        ({"a": [["epsilon"], [1], [True]]}, "row 3.* holds a bool"),
        ("id,epsilon\na,none\n", "row 2.*'none' is not a number"),
        ("id,epsilon\na,NaN\n", "'NaN' is not a number"),
        ("id,epsilon\na,1e999\n", "too large"),
        ("id,epsilon\na,−1\n", "the budget is -1"),
        ("id,epsilon\n,1\n", "row 2, column 'id': the cell is empty"),
        ("id;epsilon\na;1,000\n", "row 2.*could mean 1 or 1000"),
        ("id;epsilon\na;0,5\nb;1.000\n", "row 3.*could mean 1 or 1000"),
        ("epsilon,size\n0.5,30.000\n", "column 'size'.*could mean 30 or 30000"),
        ("epsilon;size\n0,5;30,000\n", "column 'size'.*could mean 30 or 30000"),
        ("epsilon,size\n1,2.5\n", "not a whole number"),
        ("epsilon,size\n1,1,000\n", "row 2, column 3: there are more cells"),
        ("epsilon,size,delta\n1,9,2\n", "column 'delta': δ is 2"),
        ("group,epsilon,size\na,1,9\na,2,9\n", "row 3, column 'group': row 2 has this group"),
        ("id,epsilon,delta\na,1,1e-5\nb,1,1e-6\n", "row 3, column 'delta'"),
        ('id,epsilon,note\na,1,"open\nb,2,x\n', "row 2: .*quotation marks"),
        ("group,epsilon,size\na,1,9\nTotal:,1,9\n", "row 3: this looks like a row of totals"),
        ("epsilon,budget\n1,2\n", "'epsilon' and 'budget' could both be"),
        ("group,epsilon\na,1\nb,2\n", "could be a group or a person"),
        ("id,epsilon,size\na,1,9\n", "could be a group or a person"),
        ("a,1\nb,2\n", "no column headed 'epsilon'"),
        ("", "is empty. Save"),
        ("epsilon\n", "no rows"),
        (b"PK\x03\x04cut off", "damaged"),
        (b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
    ],
)
def test_trouble_is_named_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        "Title\nid,epsilon\nb,\n",
        "id,epsilon\na,1\nb\n",
        "epsilon\n1\n\n2\n",
        {"a": [["id", "epsilon"], [], [1, None]]},
    ],
    ids=["text", "short row", "lone column", "workbook"],
)
def test_an_empty_budget_is_an_error(read, content):
    with pytest.raises(ValueError, match="row 3, column 'epsilon': the budget is empty"):
        read(content)


def test_limits(read, monkeypatch):
    with pytest.raises(ValueError, match="groups is 5,001"):
        read("epsilon,size\n" + "1,1\n" * 5001)
    monkeypatch.setattr("tf_idp.privacy.limits.TABLE_BYTES", 9000)
    with pytest.raises(ValueError, match="larger than the limit"):
        read("epsilon\n" * 2000)
    with pytest.raises(ValueError, match="unpacked size"):
        read({"a": [["epsilon"], ["1" * 30_000]]})


def test_without_openpyxl_the_extra_is_named(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match=r"tf-idp\[xlsx\]"):
        read(b"PK\x03\x04")


def test_an_empty_first_budget_of_a_lone_column_is_an_error(read):
    with pytest.raises(ValueError, match="row 2, column 'epsilon': the budget is empty"):
        read('epsilon\n""\n4\n0.5\n')
