"""A report's contents as text, for the console and the page."""

import math
from typing import TYPE_CHECKING

from tf_idp.evaluation.metrics import Estimate
from tf_idp.privacy.budgets import display

if TYPE_CHECKING:
    from tf_idp.evaluation.report import GroupReport

_TITLES = {"auc": "AUC", "calibration_error": "calibration error"}


def metric_names(report: "GroupReport") -> list[str]:
    """The metrics that any group has, with the recalls last and in the order of their classes."""
    names = dict.fromkeys(metric for found in report.metrics.values() for metric in found)
    return sorted(names, key=lambda name: int(name[7:]) if name.startswith("recall_") else -1)


def title(metric: str) -> str:
    return _TITLES.get(metric, metric.replace("recall_", "recall of class "))


def metric_rows(report: "GroupReport") -> list[list[str]]:
    """A header, then a row for each metric, with a column for each group."""
    return [
        ["", *map(display, report.metrics)],
        ["records", *(f"{size:,}" for size in report.sizes.values())],
        *(
            [title(name), *(shown(each.get(name, Estimate())) for each in report.metrics.values())]
            for name in metric_names(report)
        ),
    ]


def summary(report: "GroupReport") -> str:
    return (
        f"Worst group by {report.ranked_by}: {display(report.worst)}. Gap to the best: "
        f"{shown(report.gap)}. Brackets hold {100 * report.confidence:g}% confidence intervals."
    )


def shown(estimate: Estimate) -> str:
    if math.isnan(estimate.value):
        return "n/a"
    interval = "" if math.isnan(estimate.low) else f" [{estimate.low:.3f}, {estimate.high:.3f}]"
    return f"{estimate.value:.3f}{interval}"
