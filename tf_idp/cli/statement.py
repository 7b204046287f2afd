"""`tf-idp statement`."""

import argparse
from pathlib import Path
from typing import Any

from tf_idp.cli.parts import Result, add_command, has_format, read_plan
from tf_idp.privacy import statement
from tf_idp.privacy.errors import PrivacyError
from tf_idp.privacy.plan import guarantees, plan_to_data
from tf_idp.storage.ledger import Ledger

_CHECKPOINTS = (".keras", ".h5", ".hdf5", ".weights.json")


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "statement",
        _run,
        "print the privacy statement of a plan, checkpoint, export or ledger",
        "tf-idp statement plan.json --unit person",
        "tf-idp statement model.keras",
        "tf-idp statement savedmodels/demo --json",
    )
    parser.add_argument(
        "path",
        type=Path,
        metavar="PATH",
        help="a plan or ledger file, a .keras or .h5 file, or an export's folder",
    )
    parser.add_argument(
        "--unit",
        choices=["record", "person"],
        help="for a plan: person if it will be trained with units= (default: record)",
    )
    parser.add_argument("--digest", help="for an export: the SHA-256 digest that it must have")


def _run(options: argparse.Namespace) -> Result:
    path: Path = options.path
    path.stat()
    is_checkpoint = path.name.endswith(_CHECKPOINTS) or (path / "model.weights.h5").exists()
    if path.is_dir() and not is_checkpoint:
        result = _of_export(path, options.digest)
    elif options.digest is not None:
        raise ValueError(f"--digest is for exports, and {path} is none. Leave it out.")
    elif is_checkpoint:
        result = _of_checkpoint(path)
    elif path.is_file() and has_format(path, "tf_idp.ledger_file"):
        result = Result(*Ledger(path)._statement())
    else:
        result = _of_plan(path, options.unit or "record")
    if options.unit not in (None, result.data["unit"]):
        raise PrivacyError(f"{path} protects each {result.data['unit']}, not each {options.unit}.")
    return result


def _of_plan(path: Path, unit: str) -> Result:
    plan = read_plan(path)
    data = statement.to_data(
        guarantees(plan), [plan_to_data(plan)], unit=unit, accountant=plan.accountant
    )
    return Result(plan.statement(unit), data)


def _of_checkpoint(path: Path) -> Result:
    from tf_idp.storage.checkpoints import accounts_in

    accounts = accounts_in(path)
    if not accounts:
        raise PrivacyError(
            f"{path} holds no record of private training, so no guarantee is known for it. Save "
            "the model after training with one of tf_idp's optimizers."
        )
    for nested in accounts[1:]:
        accounts[0].restore(nested)
    return Result(*accounts[0].statement())


def _of_export(path: Path, digest: str | None) -> Result:
    from tf_idp.serving.reader import read_statement

    found = read_statement(path, digest=digest)
    checked = {"folder": str(found.folder), "digest": found.digest, "verified": found.verified}
    return Result(str(found), {**found.data, "export": checked})
