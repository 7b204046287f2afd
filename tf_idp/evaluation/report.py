"""How well a model serves each group, on held-out data."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from tf_idp.evaluation import metrics, page
from tf_idp.evaluation.audit.exposure import AttackReport, attack_section
from tf_idp.evaluation.extras import require
from tf_idp.evaluation.heldout import HeldOut, Scores
from tf_idp.evaluation.metrics import Array, Estimate
from tf_idp.evaluation.plots import plot_report
from tf_idp.evaluation.tables import metric_rows, summary
from tf_idp.privacy.budgets import Name
from tf_idp.privacy.plan import Plan
from tf_idp.privacy.statement import table

_NOT_PRIVATE = (
    "These figures are computed from the held-out records without any protection. Share this page "
    "only with people who may see those records."
)


@dataclasses.dataclass(frozen=True, repr=False)
class GroupReport:
    """What `evaluate_groups` found. It prints as a table, and is not private.

    Attributes:
        metrics: Group name to metric name to `(value, low, high)`. The metrics are `loss` and, for
            a classifier, `accuracy`, `auc`, `calibration_error` and `recall_<class>`. A group
            without records has none.
        sizes: The number of held-out records in each group.
        confidence: The level of the intervals.
        ranked_by: `"accuracy"`, or `"loss"` for a model that is no classifier.
        worst: The group that does worst by that metric.
        gap: How much better the best group does.
        plan: The model's plan, if it has one.
    """

    metrics: Mapping[Name, Mapping[str, Estimate]]
    sizes: Mapping[Name, int]
    confidence: float
    ranked_by: str
    worst: Name
    gap: Estimate
    plan: Plan | None

    def to_frame(self) -> Any:
        """A pandas frame with the columns group, records, metric, value, low and high."""
        rows = [
            (name, self.sizes[name], metric, *estimate)
            for name, found in self.metrics.items()
            for metric, estimate in found.items()
        ]
        columns = ["group", "records", "metric", "value", "low", "high"]
        return require("pandas").DataFrame(rows, columns=columns)

    def to_html(
        self, path: str | os.PathLike[str] | None = None, *, attacks: AttackReport | None = None
    ) -> str:
        """Returns one self-contained page with plots, and writes it to `path` if that is given.

        `attacks`, the result of `attack_model`, adds a section on membership attacks.
        """
        if attacks is not None and not isinstance(attacks, AttackReport):
            raise TypeError(
                f"attacks is a {type(attacks).__name__}. Pass the result of tf_idp.attack_model."
            )
        parts = [
            page.note(_NOT_PRIVATE),
            page.paragraph(summary(self)),
            page.table(metric_rows(self)),
            page.image(plot_report(self), "The table's metrics by group, with their intervals"),
        ]
        if attacks is not None:
            parts += [page.heading("Membership attacks"), *attack_section(attacks)]
        return page.publish("Model quality by group", parts, self.plan, path)

    def __repr__(self) -> str:
        return f"{table(metric_rows(self))}\n\n{summary(self)}"


def evaluate_groups(
    model: keras.Model,
    data: Any,
    membership: Any = None,
    *,
    transform: Callable[..., Any] | None = None,
    output: str | int | None = None,
    confidence: float = 0.95,
) -> GroupReport:
    """Measures a compiled model on each group's held-out records, which get no protection.

    Args:
        model: Any compiled Keras model, private or not.
        data: As for `PoissonBatches`; a `tf.data.Dataset` may be batched.
        membership: As for `PoissonBatches`. The groups need not be the plan's.
        transform: As for `PoissonBatches`.
        output: With several outputs, the name or position of the one that class metrics are for.
        confidence: The level of the intervals.
    """
    confidence = metrics.checked_confidence(confidence)
    held_out, plan = HeldOut(data, membership, transform, output), plan_of(model)
    groups, scores = held_out.groups(plan), held_out.scorer(model)()
    found = {name: _measured(scores, rows, confidence) for name, rows in groups.items()}
    metric, sign = ("loss", -1) if scores.labels is None else ("accuracy", 1)

    def merit(name: Name) -> float:
        value = found[name][metric].value
        return -math.inf if math.isnan(value) else sign * value

    ranked = sorted((name for name in found if found[name]), key=merit)
    ends = [found[ranked[-1]][metric], found[ranked[0]][metric]][::sign]
    gap = metrics.difference(*ends) if len(ranked) > 1 else Estimate(0.0, 0.0, 0.0)
    sizes = {name: len(rows) for name, rows in groups.items()}
    return GroupReport(found, sizes, confidence, metric, ranked[0], gap, plan)


def plan_of(model: keras.Model) -> Plan | None:
    plan = getattr(getattr(model, "optimizer", None), "plan", None)
    return plan if isinstance(plan, Plan) else None


def _measured(scores: Scores, rows: Array, confidence: float) -> dict[str, Estimate]:
    if len(rows) == 0:
        return {}
    found = {"loss": metrics.mean(scores.losses[rows], confidence)}
    if scores.labels is None or scores.probabilities is None:
        return found
    labels, probabilities, hits = scores.labels[rows], scores.probabilities[rows], scores.hits[rows]
    return found | {
        "accuracy": metrics.proportion(hits, confidence),
        "auc": metrics.auc(labels, probabilities, confidence),
        "calibration_error": metrics.calibration_error(labels, probabilities, confidence),
        **{
            f"recall_{each}": metrics.proportion(hits[labels == each], confidence)
            for each in np.unique(labels)
        },
    }
