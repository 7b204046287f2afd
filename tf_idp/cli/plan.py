"""`tf-idp plan`."""

import argparse
import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any

from tf_idp.cli import groups
from tf_idp.cli.parts import Result, add_command, has_format
from tf_idp.privacy import arguments
from tf_idp.privacy.calibration import METHODS, calibrate
from tf_idp.privacy.errors import PrivacyError, PrivacyWarning
from tf_idp.privacy.plan import plan_to_data
from tf_idp.storage.budget_tables import BudgetTable
from tf_idp.storage.files import write_atomically
from tf_idp.storage.ledger import Ledger

_RUN = "--batch-size 1024 --epochs 10 --clip 1"
_PASSED_ON = ("batch_size", "l2_norm_clip", "epochs", "steps", "method", "accountant", "correction")


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "plan",
        _run,
        "find sample rates, clip norms and noise that meet each group's budget",
        f"tf-idp plan --group a:0.5:3000 --group b:4:9000 --delta 1e-6 {_RUN}",
        f"tf-idp plan consent.xlsx --delta 1e-6 {_RUN} --output plan.json",
        f"tf-idp plan --after ledger.json {_RUN}",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the plan as JSON")
    groups.add_to(parser)
    run = parser.add_argument_group("the run")
    run.add_argument("--delta", type=float, help="such as 1e-6 (default: the groups' own)")
    run.add_argument(
        "--batch-size", type=float, required=True, metavar="N", help="expected records in a step"
    )
    length = run.add_mutually_exclusive_group(required=True)
    length.add_argument("--epochs", type=float, metavar="N", help="passes over the data")
    length.add_argument("--steps", type=int, metavar="N", help="instead of --epochs")
    run.add_argument(
        "--l2-norm-clip",
        "--clip",
        type=float,
        required=True,
        metavar="NORM",
        help="the clip norm around which the groups' own are set",
    )
    run.add_argument("--method", choices=METHODS, default="balanced", help="default: balanced")
    run.add_argument(
        "--accountant", choices=["rdp", "pld"], default="rdp", help="pld is slower and tighter"
    )
    run.add_argument("--balance", type=float, help="for balanced: 0 best overall, 1 best worst-off")
    run.add_argument(
        "--sample-share", type=float, metavar="SHARE", help="for combined: 0 scale, 1 sample"
    )
    run.add_argument(
        "--correction",
        type=float,
        metavar="SHARE",
        help="budget for correcting the outputs (default: 0.1 for balanced, else 0)",
    )
    run.add_argument(
        "--after",
        type=Path,
        metavar="LEDGER",
        help="stay within what this ledger has left; without groups, use the ledger's",
    )
    run.add_argument(
        "--share",
        type=float,
        default=1,
        help="spend at most this part of each epsilon (default: 1)",
    )


def _run(options: argparse.Namespace) -> Result:
    output = options.output
    if output and output.exists() and not _is_replaceable(output):
        raise ValueError(f"{output} exists and is no plan. Choose another --output.")
    ledger = Ledger(options.after) if options.after else None
    given = groups.given(options, functools.partial(_counted_by, options))
    chosen = given or (ledger.groups if ledger else None)
    if not chosen:
        raise ValueError("There are no groups. Pass a table, --group or --after.")
    share = arguments.number("--share", options.share, "more than 0, up to 1", lambda v: 0 < v <= 1)
    plan = calibrate(
        {name: dataclasses.replace(g, epsilon=share * g.epsilon) for name, g in chosen.items()},
        delta=groups.delta_of(chosen, options.delta),
        after=ledger,
        balance=options.balance,
        sample_share=options.sample_share,
        **{name: getattr(options, name) for name in _PASSED_ON},
    )
    if output:
        write_atomically(output.resolve(), f"{plan.to_json()}\n".encode())
    return Result(str(plan), plan_to_data(plan))


def _counted_by(options: argparse.Namespace, table: BudgetTable) -> Any:
    if options.after and not options.public_counts:
        raise PrivacyError(
            f"Counting {options.table} again would show new sizes that {options.after} has not "
            "paid for. Leave out the table and its options: the ledger has the groups."
        )
    if groups.has_repeats(table):
        warnings.warn(
            "Some identifiers have several rows, so the sizes count people. Train with units=.",
            PrivacyWarning,
            stacklevel=1,
        )
    return table.ids


def _is_replaceable(path: Path) -> bool:
    return path.is_file() and (path.stat().st_size == 0 or has_format(path, "tf_idp.plan"))
