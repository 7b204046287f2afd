"""`tf-idp audit`."""

import argparse
from pathlib import Path
from typing import Any

import tf_idp
from tf_idp.cli.parts import REFUSED, Result, add_command, read_plan


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "audit",
        _run,
        "train by a plan on made-up records, and bound each group's true ε from below",
        "tf-idp audit plan.json",
    )
    parser.add_argument("path", type=Path, metavar="PLAN", help="a plan's JSON file")
    parser.add_argument(
        "--confidence", type=float, default=0.95, help="that all bounds hold (default: 0.95)"
    )
    parser.add_argument(
        "--canaries", type=int, metavar="N", help="made-up records for each group: more are slower"
    )


def _run(options: argparse.Namespace) -> Result:
    plan = read_plan(options.path)
    audit = tf_idp.audit_plan(plan, confidence=options.confidence, canaries=options.canaries)
    return Result(str(audit), audit.to_dict(), 0 if audit.passed else REFUSED)
