"""Per-group validation metrics in Keras's logs."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tf_idp.evaluation.heldout import HeldOut
from tf_idp.evaluation.report import plan_of
from tf_idp.privacy.budgets import display


class GroupValidation(keras.callbacks.Callback):
    """Adds each group's validation metrics to the logs at the end of every epoch.

    The keys are `val_loss_<group>` and `val_worst_loss`, and for a classifier also
    `val_accuracy_<group>` and `val_worst_accuracy`. List it before any callback that reads them.
    The records get no protection. The arguments are those of `evaluate_groups`.
    """

    def __init__(
        self,
        data: Any,
        membership: Any = None,
        *,
        transform: Callable[..., Any] | None = None,
        output: str | int | None = None,
    ) -> None:
        super().__init__()
        self._held_out = HeldOut(data, membership, transform, output)

    def on_train_begin(self, logs: Any = None) -> None:
        groups = self._held_out.groups(plan_of(self.model))
        self._rows = {display(name): rows for name, rows in groups.items() if len(rows)}
        # Traced now if possible, so that unfit data is reported before any budget is spent.
        self._scores = self._held_out.scorer(self.model) if self.model.built else None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._scores = self._scores or self._held_out.scorer(self.model)
        scores = self._scores()
        by_record: list[tuple[str, Any, Any]] = [("loss", scores.losses, np.max)]
        if scores.labels is not None:
            by_record.append(("accuracy", scores.hits, np.min))
        for metric, values, worst in by_record:
            means = {f"val_{metric}_{n}": float(values[r].mean()) for n, r in self._rows.items()}
            logs.update(means | {f"val_worst_{metric}": float(worst(list(means.values())))})
