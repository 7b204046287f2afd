"""Per-group validation metrics in Keras's logs."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tf_idp.evaluation import user_metrics
from tf_idp.evaluation.heldout import HeldOut, Predictions
from tf_idp.evaluation.report import plan_of
from tf_idp.privacy.budgets import display


class GroupValidation(keras.callbacks.Callback):
    """Adds each group's validation metrics to the logs at the end of every epoch.

    The keys are `val_<metric>_<group>` and `val_worst_<metric>`, for `loss`, for a classifier's
    `log_loss` and `accuracy`, and for a regression's `mse`. Each of `metrics=` gets only the first,
    since it may be better high or low. List it before any callback that reads them. The records
    get no protection. The arguments are those of `evaluate_groups`.
    """

    def __init__(
        self,
        data: Any,
        membership: Any = None,
        *,
        transform: Callable[..., Any] | None = None,
        metrics: Any = None,
        output: str | int | None = None,
    ) -> None:
        super().__init__()
        self._requests = user_metrics.requested(metrics)
        self._held_out = HeldOut(data, membership, transform, output)

    def on_train_begin(self, logs: Any = None) -> None:
        self._rows = self._held_out.groups(plan_of(self.model))
        # Tried now if possible, so that unfit data or metrics are reported before budget is spent.
        self._predict = self._held_out.predictor(self.model) if self.model.built else None
        if self._predict is not None:
            self._logs(self._predict())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._predict = self._predict or self._held_out.predictor(self.model)
        logs.update(self._logs(self._predict()))

    def _logs(self, predictions: Predictions) -> dict[str, float]:
        samples = self._held_out.samples(self._rows, predictions.weights)
        found = {"loss": {n: predictions.losses[self._rows[n]].mean() for n in samples}}
        if forecast := predictions.forecast:
            by_record = {forecast.score_name: forecast.scores}
            by_record |= {"accuracy": forecast.hits} if forecast.has_hard_labels else {}
            for metric, values in by_record.items():
                found[metric] = {name: s.average(values[s.rows]) for name, s in samples.items()}
        worst = {
            f"val_worst_{metric}": float(
                (np.min if metric == "accuracy" else np.max)([*means.values()])
            )
            for metric, means in found.items()
        }
        output = self._held_out.output
        own = user_metrics.bind(self._requests, self.model, output, predictions, found)
        for metric, bound in own.items():
            found[metric] = {name: bound.of_rows(sample.rows) for name, sample in samples.items()}
        return {
            f"val_{m}_{display(n)}": float(v) for m in found for n, v in found[m].items()
        } | worst
