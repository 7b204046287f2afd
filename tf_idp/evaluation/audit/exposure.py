"""What membership attacks found, as a table, a plot and a page."""

import dataclasses
import math
import os
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tf_idp.evaluation import page, plots
from tf_idp.evaluation.audit.roc import FALSE_POSITIVE_RATES, Attack
from tf_idp.evaluation.extras import require
from tf_idp.evaluation.metrics import Array, Estimate
from tf_idp.privacy.budgets import Name, display, listed
from tf_idp.privacy.plan import Plan
from tf_idp.privacy.statement import table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TITLES = {"loss": "loss threshold", "lira": "LiRA"}
_NOT_PRIVATE = (
    "NOT PRIVATE. These results are computed from training records without any protection. Share "
    "them only with people who may see those records."
)


@dataclasses.dataclass(frozen=True, repr=False)
class AttackReport:
    """What `attack_model` found. It prints as a table, and is not private.

    Attributes:
        attacks: Group name to `"loss"` and, with shadow models, `"lira"`, to that attack's result.
            A group that lacks members or non-members has none.
        sizes: Each group's numbers of members and of non-members.
        limits: Group name to false-positive rate to the most that its guarantee lets any attack
            find. Empty for a plain model, and for groups that are not the plan's.
        confidence: The level of each interval.
        shadows: The number of shadow models.
        plan: The model's plan, if it has one.
    """

    attacks: Mapping[Name, Mapping[str, Attack]]
    sizes: Mapping[Name, tuple[int, int]]
    limits: Mapping[Name, Mapping[float, float]]
    confidence: float
    shadows: int
    plan: Plan | None

    @property
    def over_limit(self) -> list[Name]:
        """The groups whose limit is exceeded, at the confidence for all comparisons together."""
        return [
            name
            for name, limits in self.limits.items()
            if any(
                attack.least_rates[rate] > limit
                for attack in self.attacks[name].values()
                for rate, limit in limits.items()
            )
        ]

    def to_frame(self) -> Any:
        """A pandas frame with the columns group, attack, metric, value, low, high and limit."""
        rows: list[tuple[Any, ...]] = []
        for name, found in self.attacks.items():
            for kind, attack in found.items():
                rows.append((name, kind, "auc", *attack.auc, math.nan))
                rows += [
                    (name, kind, f"tpr_at_{rate}", *each, self.limits.get(name, {}).get(rate))
                    for rate, each in attack.true_positive_rates.items()
                ]
        columns = ["group", "attack", "metric", "value", "low", "high", "limit"]
        return require("pandas").DataFrame(rows, columns=columns).astype({"limit": float})

    def plot(self) -> "Figure":
        """Each group's ROC curves on logarithmic axes, under its limit. Shows up to ten groups."""
        names = plots.spread([name for name, found in self.attacks.items() if found])
        across = min(len(names), 4 if len(names) > 6 else 3)
        down = math.ceil(len(names) / across)
        figure = plots.new_figure(10, down * min(4.2, 10 / across) + 0.4)
        least = 0.7 / (1 + max(self.sizes[name][1] for name in names))
        rates = np.geomspace(least, 1, 100)
        limits = self.plan.true_positive_rates(rates) if self.plan and self.limits else {}
        handles: dict[str, Any] = {}
        for place, name in enumerate(names, 1):
            axes = figure.add_subplot(down, across, place)
            _draw(axes, self.attacks[name], rates, limits.get(name))
            axes.set_title(plots.wrapped(name), parse_math=False)
            handles |= {str(line.get_label()): line for line in axes.lines}
        figure.legend(handles=handles.values(), loc="outside lower center", ncols=len(handles))
        figure.suptitle("Membership attacks (not private)")
        return figure

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Returns one self-contained page with plots, and writes it to `path` if that is given."""
        return page.publish("Membership attacks", attack_section(self), self.plan, path)

    def __repr__(self) -> str:
        notes = (textwrap.fill(text, 96) for text in (_summary(self), _NOT_PRIVATE))
        return "\n\n".join([table(_rows(self)), *notes])


def attack_section(report: AttackReport) -> list[str]:
    return [
        page.note(_NOT_PRIVATE),
        page.paragraph(_summary(report)),
        page.table(_rows(report)),
        page.image(report.plot(), "Each group's ROC curves, under the limit of its guarantee"),
        page.paragraph(
            "The left end of a curve rests on a few records, and can cross a limit by chance. "
            "Judge by the intervals."
        ),
    ]


def _rows(report: AttackReport) -> list[list[str]]:
    rows = [["group", "members / others", "attack", "AUC"]]
    rows[0] += [f"TPR at {100 * rate:g}% FPR" for rate in FALSE_POSITIVE_RATES]
    for name, found in report.attacks.items():
        lines = [
            [
                _TITLES[kind],
                _shown(each.auc, 1, ".3f"),
                *map(_shown, each.true_positive_rates.values()),
            ]
            for kind, each in found.items()
        ] or [["n/a"] * (len(rows[0]) - 2)]
        if name in report.limits:
            lines.append(
                ["limit", "", *(_shown(Estimate(v)) for v in report.limits[name].values())]
            )
        lead = [display(name), "{:,} / {:,}".format(*report.sizes[name])]
        rows += [lead + lines[0], *(["", "", *line] for line in lines[1:])]
    return rows


def _shown(estimate: Estimate, scale: int = 100, form: str = ".2f") -> str:
    value, low, high = (format(scale * each, form) for each in estimate)
    interval = "" if math.isnan(estimate.low) else f" [{low}, {high}]"
    return "n/a" if math.isnan(estimate.value) else value + "%" * (scale == 100) + interval


def _summary(report: AttackReport) -> str:
    if report.over_limit:
        verdict = (
            f"An attack EXCEEDS the limit of {listed(report.over_limit)}. Either members and "
            "non-members differ in more than membership, or the guarantee does not hold."
        )
    elif report.limits:
        verdict = (
            "No attack is shown to exceed a group's limit. This verdict allows for the number of "
            "comparisons; the intervals do not."
        )
    else:
        verdict = "No guarantee limits the attacks on these groups."
    shadows = f" LiRA used {report.shadows} shadow models." if report.shadows else ""
    return (
        f"{verdict} TPR is the share of members found, FPR the share of non-members mistaken for "
        f"members. Brackets hold {100 * report.confidence:g}% confidence intervals.{shadows}"
    )


def _draw(axes: Any, attacks: Mapping[str, Attack], rates: Array, limit: Any) -> None:
    for index, (kind, attack) in enumerate(attacks.items()):
        false, true = attack.curve
        axes.plot(false, np.where(true > 0, true, np.nan), color=f"C{index}", label=_TITLES[kind])
    axes.plot(rates, rates, color="0.5", linestyle=":", label="guessing")
    if limit is not None:
        axes.plot(rates, limit, color="C3", linestyle="--", label="limit of the guarantee")
        axes.fill_between(rates, limit, 1, color="C3", alpha=0.08, linewidth=0)
    span = rates[0], 1
    axes.set(xscale="log", yscale="log", xlim=span, ylim=span, box_aspect=1)
    axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
