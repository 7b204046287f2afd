"""A report's tables as text, for the console and the page."""

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from tf_idp.evaluation.measures import Decile, column_key
from tf_idp.evaluation.metrics import Estimate
from tf_idp.privacy.budgets import display

if TYPE_CHECKING:
    from tf_idp.evaluation.report import GroupReport

OVERALL = "overall"
_TITLES = {
    "auc": "AUC",
    "brier": "Brier score",
    "calibration_error": "calibration error",
    "log_loss": "log loss",
    "mae": "MAE",
    "mse": "squared error",
    "r2": "R²",
}
_MEANS = re.compile(r"(predicted|observed|mean_error)(_\d+)?")
_RECALL = re.compile(r"recall_(\d+)")


class _Part(NamedTuple):
    """A group, or all records together."""

    heading: str
    metrics: Mapping[str, Estimate]
    deciles: tuple[Decile, ...]
    records: int
    people: int | None


def metric_names(report: "GroupReport") -> list[str]:
    """All but those of `mean_rows`, with the recalls last."""
    names = [name for name in report.overall if not (report.task and _MEANS.fullmatch(name))]
    return sorted(names, key=lambda name: bool(_RECALL.fullmatch(name)))


def title(metric: str) -> str:
    recall = _RECALL.fullmatch(metric)
    return f"recall of class {recall[1]}" if recall else _TITLES.get(metric, display(metric))


def quantity(report: "GroupReport") -> str:
    """What the model predicts, in a word."""
    return {"regression": "value", "multiclass": "share"}.get(report.task or "", "risk")


def column_title(report: "GroupReport", column: int) -> str:
    noun = {"regression": "target", "multiclass": "class"}.get(report.task or "", "label")
    return f"{noun} {column}"


def mean_rows(report: "GroupReport") -> list[list[str]]:
    """Mean predicted beside mean observed, overall and for each group."""
    parts = _parts(report)
    if len(report.columns) > 1:
        return [
            [f"predicted / observed {quantity(report)}", *(part.heading for part in parts)],
            *(
                [column_title(report, column), *(_pair(report, part, column) for part in parts)]
                for column in report.columns
            ),
        ]
    rows = [[f"mean {quantity(report)}", "predicted", "observed", "predicted - observed"]]
    for part in parts:
        predicted, observed, error = means_of(report, part.metrics, 0)
        rows.append([part.heading, number(predicted.value), shown(observed), shown(error)])
    return rows


def means_of(report: "GroupReport", found: Mapping[str, Estimate], column: int) -> list[Estimate]:
    """The mean predicted, the mean observed and their difference."""
    keys = (
        column_key(m, column, len(report.columns)) for m in ("predicted", "observed", "mean_error")
    )
    return [found.get(key, Estimate()) for key in keys]


def decile_rows(report: "GroupReport", column: int, *, in_full: bool) -> list[list[str]]:
    """Each group has deciles of its own. `in_full` adds the intervals of the observed means."""
    parts = [part for part in _parts(report) if part.deciles]
    cells = [
        {
            each.decile: f"{number(each.predicted)} / "
            + (
                shown(Estimate(each.observed, each.low, each.high))
                if in_full
                else number(each.observed)
            )
            for each in part.deciles
            if each.column == column
        }
        for part in parts
    ]
    lead = f"{column_title(report, column)}, " if len(report.columns) > 1 else ""
    return [
        [f"{lead}predicted / observed", *(part.heading for part in parts)],
        *(
            [f"decile {decile}", *(each.get(decile, "") for each in cells)]
            for decile in sorted(set().union(*cells))
        ),
    ]


def metric_rows(report: "GroupReport") -> list[list[str]]:
    """A header, then a row for each metric, with a column overall and for each group."""
    parts = _parts(report)
    people = [["people", *(f"{part.people:,}" for part in parts)]] if report.people else []
    return [
        ["", *(part.heading for part in parts)],
        ["records", *(f"{part.records:,}" for part in parts)],
        *people,
        *(
            [title(name), *(shown(part.metrics.get(name, Estimate())) for part in parts)]
            for name in metric_names(report)
        ),
    ]


def shown(estimate: Estimate) -> str:
    if not math.isfinite(estimate.value) or math.isnan(estimate.low):
        return number(estimate.value)
    finite = [abs(each) for each in estimate if math.isfinite(each)]
    value, low, high = (number(each, like=max(finite)) for each in estimate)
    return f"{value} [{low}, {high}]"


def number(value: float, like: float | None = None) -> str:
    """With three decimals; with more for a rare event's risk, and fewer for a large cost."""
    if math.isnan(value):
        return "n/a"
    size = abs(value if like is None else like)
    if size >= 1e12:
        return f"{value:.3g}"
    decimals = 0 if size >= 1000 else 1 if size >= 100 else 3
    if 1e-7 < size < 0.01:
        decimals = 1 - math.floor(math.log10(size))
    return f"{value:z,.{decimals}f}"


def _parts(report: "GroupReport") -> list[_Part]:
    """All records and then each group, or just the group if there is only one."""
    groups = [
        _Part(
            display(name) + (" *" if name in report.defined_by_outcome else ""),
            found,
            report.deciles[name],
            report.sizes[name],
            report.people[name] if report.people else None,
        )
        for name, found in report.metrics.items()
    ]
    records = sum(report.sizes.values())
    whole = _Part(OVERALL, report.overall, report.overall_deciles, records, report.overall_people)
    return [whole, *groups] if len(groups) > 1 else groups


def _pair(report: "GroupReport", part: _Part, column: int) -> str:
    predicted, observed, _ = means_of(report, part.metrics, column)
    return f"{number(predicted.value)} / {number(observed.value)}" if part.metrics else "n/a"
