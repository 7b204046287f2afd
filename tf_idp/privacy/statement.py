"""Guarantees and plans as text for people."""

import decimal
import math
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tf_idp.privacy.budgets import Name, display

if TYPE_CHECKING:
    from tf_idp.privacy.plan import Plan

NOT_PRIVATE = (
    "NOT PRIVATE. This model was trained with an explicit seed, for debugging. Anyone who knows "
    "the seed can remove the noise, so no group has any guarantee."
)
_MEANING = (
    "For a record in a group with guarantee (ε, δ): whatever someone concludes from the trained "
    "weights, the chance of that conclusion is at most exp(ε) times what it would be without the "
    "record, plus δ, and the same the other way round. This holds whatever else they know, and "
    "covers every prediction made with the weights. Smaller numbers protect more."
)
_LIMITS = (
    "The unit is one record, added or removed. Someone with several records is protected less. "
    "Moving a record to another group counts as a removal and an addition.",
    "Group names, budgets and declared sizes are public. Which record is in which group is not.",
    "Training logs, validation data, the starting weights, preprocessing statistics, the choice "
    "of hyper-parameters, training with other optimizers and other runs on the same data are not "
    "covered.",
)


class Guarantee(NamedTuple):
    """What one group asked for and what it gets."""

    name: Name
    size: int
    budget: float
    epsilon: float
    delta: float


def in_words(guarantees: Sequence[Guarantee], steps: int, notes: Sequence[str] = ()) -> str:
    method = (
        f"Training takes at most {steps:,} steps. Each samples records independently (Poisson "
        "sampling), bounds each record's gradient by its group's clip norm, and adds Gaussian "
        "noise. The cost is computed with Rényi differential privacy."
    )
    parts = [
        "Privacy statement",
        "Each group of records has its own differential privacy guarantee:",
        table(guarantee_rows(guarantees)),
        *(textwrap.fill(text, 96) for text in (_MEANING, method, *notes)),
        "\n".join(textwrap.fill(f"- {text}", 96, subsequent_indent="  ") for text in _LIMITS),
    ]
    return "\n\n".join(parts) + "\n"


def plan_table(plan: "Plan", guarantees: Sequence[Guarantee]) -> str:
    rows = [("phase", "steps", "noise std", "batch size", "group", "sample rate", "clip norm")]
    for number, phase in enumerate(plan.phases, 1):
        lead = (str(number), f"{phase.steps:,}", f"{phase.noise_std:.4g}", f"{phase.batch_size:g}")
        for name in plan.groups:
            rate, clip = phase.sample_rates[name], phase.clip_norms[name]
            rows.append((*lead, display(name), f"{rate:.4g}", f"{clip:.4g}"))
            lead = ("", "", "", "")
    title = f"Plan: steps {plan.steps:,}, epochs {plan.epochs:g}, accountant {plan.accountant}"
    return "\n\n".join([title, table(guarantee_rows(guarantees)), table(rows)])


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in rows
    )


def guarantee_rows(guarantees: Sequence[Guarantee]) -> Sequence[Sequence[str]]:
    rows = [("group", "declared size", "budget", "epsilon", "delta")]
    for each in sorted(guarantees, key=lambda each: each.budget):
        budget = f"{each.budget:g}" if each.budget < math.inf else "no protection"
        figures = _rounded_up(each.epsilon), _rounded_up(each.delta)
        rows.append((display(each.name), f"{each.size:,}", budget, *figures))
    return rows


def _rounded_up(value: float) -> str:
    """Six digits that never understate `value`."""
    context = decimal.Context(prec=6, rounding=decimal.ROUND_CEILING)
    return f"{float(context.create_decimal(repr(value))):g}"


def _width(text: str) -> int:
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in text
        if not unicodedata.combining(char)
    )
