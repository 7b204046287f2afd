"""How well a model serves each group, on held-out data."""

import dataclasses
import math
import os
import textwrap
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from tf_idp.evaluation import findings, measures, page, tables, user_metrics
from tf_idp.evaluation.audit.exposure import AttackReport, attack_section
from tf_idp.evaluation.extras import require
from tf_idp.evaluation.forecasts import Task, constant_score
from tf_idp.evaluation.heldout import HeldOut
from tf_idp.evaluation.measures import Decile
from tf_idp.evaluation.metrics import Array, Estimate, checked_confidence, difference, mean
from tf_idp.evaluation.plots import plot_calibration, plot_report
from tf_idp.evaluation.samples import Sample, correlation
from tf_idp.evaluation.selection import defined_by_outcome
from tf_idp.privacy.budgets import Name
from tf_idp.privacy.plan import Plan
from tf_idp.privacy.statement import table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOT_PRIVATE = (
    "These figures are computed from the held-out records without any protection. Share this page "
    "only with people who may see those records."
)


@dataclasses.dataclass(frozen=True, repr=False)
class GroupReport:
    """What `evaluate_groups` found. It prints as a table, and is not private.

    Attributes:
        metrics: Group name to metric name to `(value, low, high)`. A group without records has
            none. The manual's page on reports lists the metrics.
        overall: The same metrics for all records together.
        deciles: Each group's predicted and observed means, by decile of its predictions.
        overall_deciles: The same for all records together.
        sizes: The number of held-out records in each group.
        people: With `units=`, the number of people in each group.
        overall_people: With `units=`, the number of people in all.
        task: `"binary"`, `"multiclass"`, `"multilabel"` or `"regression"`; `None` if the outputs
            can be read as none of these.
        columns: The classes, labels or targets that have deciles: all, or the ten furthest off.
        defined_by_outcome: The groups whose calibration means nothing, since the outcome decides
            who is in them.
        confidence: The level of the intervals.
        ranked_by: `"log_loss"`, for a regression `"mse"`, and without a task `"loss"`.
        worst: The group that does worst by that metric.
        gap: How much better the best group does.
        constant_score: That metric overall, had the observed mean been predicted for everyone.
        plan: The model's plan, if it has one.
    """

    metrics: Mapping[Name, Mapping[str, Estimate]]
    overall: Mapping[str, Estimate]
    deciles: Mapping[Name, tuple[Decile, ...]]
    overall_deciles: tuple[Decile, ...]
    sizes: Mapping[Name, int]
    people: Mapping[Name, int] | None
    overall_people: int | None
    task: Task | None
    columns: tuple[int, ...]
    defined_by_outcome: tuple[Name, ...]
    confidence: float
    ranked_by: str
    worst: Name
    gap: Estimate
    constant_score: float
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

    def plot_calibration(self) -> "Figure":
        """A Matplotlib figure of observed against predicted means, by decile."""
        if not self.overall_deciles:
            raise ValueError(
                "The model's outputs are not finite probabilities or estimates of its target, so "
                "there is nothing to plot. With several outputs, name one with output=."
            )
        return plot_calibration(self)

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
            *self._calibration_section(),
            page.heading("Scores"),
            page.paragraph(findings.ranking(self)),
            page.table(tables.metric_rows(self)),
            page.image(plot_report(self), "The table's metrics by group, with their intervals"),
        ]
        if attacks is not None:
            parts += [page.heading("Membership attacks"), *attack_section(attacks)]
        return page.publish("Model quality by group", parts, self.plan, path)

    def _calibration_section(self) -> list[str]:
        if self.task is None:
            return []
        parts = [
            page.heading("Predicted and observed"),
            page.table(tables.mean_rows(self)),
            *map(page.paragraph, findings.calibration(self)),
        ]
        if self.overall_deciles:
            parts += [
                page.image(self.plot_calibration(), "Observed against predicted means, by decile"),
                page.heading("By decile of the prediction"),
                *(page.table(tables.decile_rows(self, c, in_full=True)) for c in self.columns),
            ]
        return parts

    def __repr__(self) -> str:
        parts = []
        if self.task is not None:
            sentences = (textwrap.fill(each, 100) for each in findings.calibration(self))
            parts += [table(tables.mean_rows(self)), "\n".join(sentences)]
        if self.overall_deciles and len(self.columns) == 1:
            parts.append(table(tables.decile_rows(self, 0, in_full=False)))
        parts += [table(tables.metric_rows(self)), textwrap.fill(findings.ranking(self), 100)]
        return "\n\n".join(parts)


def evaluate_groups(
    model: keras.Model,
    data: Any,
    membership: Any = None,
    *,
    transform: Callable[..., Any] | None = None,
    units: Any = None,
    metrics: Any = None,
    output: str | int | None = None,
    confidence: float = 0.95,
) -> GroupReport:
    """Measures a compiled model on each group's held-out records, which get no protection.

    Args:
        model: Any compiled Keras model, private or not.
        data: As for `PoissonBatches`; a `tf.data.Dataset` may be batched. Sample weights, if it has
            any, weigh every figure.
        membership: As for `PoissonBatches`. The groups need not be the plan's.
        transform: As for `PoissonBatches`.
        units: As for `PoissonBatches`. The intervals then allow for one person's records being
            alike. The figures still average over records.
        metrics: Further metrics, as a list or by name in a dict: Keras metrics, their names, or
            functions of `(y_true, y_pred)`. `"compiled"` stands for those that `compile` got.
        output: With several outputs, the name or position of the one that the metrics are for.
        confidence: The level of the intervals.

    Returns:
        A report that prints predicted beside observed, and each metric with its interval.
    """
    confidence, requests = checked_confidence(confidence), user_metrics.requested(metrics)
    held_out, plan = HeldOut(data, membership, transform, output, units), plan_of(model)
    groups, predictions = held_out.groups(plan), held_out.predictor(model)()
    forecast, everyone = predictions.forecast, np.arange(len(predictions.losses))
    whole = held_out.sample(everyone, predictions.weights, confidence)
    samples = held_out.samples(groups, predictions.weights, confidence)
    rows_of = {name: sample.rows for name, sample in samples.items()}
    by_outcome = defined_by_outcome(forecast, rows_of) if forecast else ()
    columns = measures.shown_columns(forecast, whole) if forecast else []

    def built_in(rows: Array, sample: Sample, by_outcome: bool) -> dict[str, Estimate]:
        # The compiled loss has the weights in it already.
        loss = mean(predictions.losses[rows], held_out.sample(rows, None, confidence))
        found = measures.measure(forecast, sample, by_outcome=by_outcome) if forecast else {}
        return found | {"loss": loss}

    def deciles(sample: Sample) -> tuple[Decile, ...]:
        return measures.deciles(forecast, sample, columns) if forecast else ()

    overall = built_in(everyone, whole, False)
    own = user_metrics.bind(requests, model, output, predictions, overall)
    overall |= {key: metric.estimate(whole) for key, metric in own.items()}
    found: dict[Name, dict[str, Estimate]] = {name: {} for name in groups}
    for name, sample in samples.items():
        if len(groups[name]) == len(everyone):
            found[name] = overall
            continue
        found[name] = built_in(groups[name], sample, name in by_outcome)
        found[name] |= {key: metric.estimate(sample) for key, metric in own.items()}
    ranked_by = forecast.score_name if forecast else "loss"
    scores = forecast.scores if forecast else predictions.losses
    worst, gap = _worst_and_gap({n: found[n][ranked_by] for n in samples}, samples, scores)
    people = {name: len(np.unique(held_out.people[rows])) for name, rows in groups.items()}
    return GroupReport(
        metrics=found,
        overall=overall,
        deciles={
            n: deciles(samples[n]) if n in samples and n not in by_outcome else () for n in groups
        },
        overall_deciles=deciles(whole),
        sizes={name: len(rows) for name, rows in groups.items()},
        people=None if units is None else people,
        overall_people=None if units is None else len(np.unique(held_out.people)),
        task=forecast.task if forecast else None,
        columns=tuple(columns),
        defined_by_outcome=by_outcome,
        confidence=confidence,
        ranked_by=ranked_by,
        worst=worst,
        gap=gap,
        constant_score=constant_score(forecast.of(whole.rows), whole.weights)
        if forecast
        else math.nan,
        plan=plan,
    )


def plan_of(model: keras.Model) -> Plan | None:
    plan = getattr(getattr(model, "optimizer", None), "plan", None)
    return plan if isinstance(plan, Plan) else None


def _worst_and_gap(
    means: Mapping[Name, Estimate], samples: Mapping[Name, Sample], scores: Array
) -> tuple[Name, Estimate]:
    """A group whose score is not a number is the worst."""
    ranked = sorted(
        means, key=lambda n: -math.inf if math.isnan(means[n].value) else -means[n].value
    )
    if len(ranked) == 1:
        return ranked[0], Estimate(0.0, 0.0, 0.0)
    worst, best = samples[ranked[0]], samples[ranked[-1]]
    shared = correlation(worst, scores[worst.rows], best, scores[best.rows])
    return ranked[0], difference(means[ranked[0]], means[ranked[-1]], shared)
