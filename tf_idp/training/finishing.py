"""What a plan's first and last steps do beyond the others. Only `Corrector` reads any record."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_idp.mechanism.randomness import Entropy
from tf_idp.training import averaging, label_scale
from tf_idp.training.correcting import Corrector
from tf_idp.training.drawing import Drawer
from tf_idp.training.examples import Example
from tf_idp.training.replicas import Replicas


class Finisher:
    """Ends a run. With a correction in the plan, it averages the weights and corrects them.

    Attributes:
        closing_step: The number of the step from which on the run is no longer cut short.
        was_cut_short: Whether the steps before that one were skipped.
    """

    def __init__(
        self,
        model: keras.Model,
        spec: Example,
        drawer: Drawer,
        entropy: Entropy,
        replicas: Replicas,
    ) -> None:
        self._model, self._optimizer, self._plan = model, model.optimizer, model.optimizer.plan
        self._average = model.optimizer._workshop.average
        self._snapshots = averaging.snapshots(self._plan, model.trainable_weights)
        self._corrector = None
        self._divided: Callable[[], Any] = contextlib.nullcontext
        if self._plan.correction:
            self._corrector = Corrector(model, spec, drawer, entropy, replicas)
            if head := self._corrector.scaled_head:
                self._divided = label_scale.Divider(self._optimizer, head).divided
        self.closing_step = self._plan.steps - averaging.closing_steps(self._plan)
        self.was_cut_short = False

    def start_at(self, step: int) -> None:
        """Precedes the drawing of batches from the step with this number on."""
        if self._corrector:
            self._corrector.start_at(step)

    def cut_short(self) -> None:
        """Notes that the run goes on at `closing_step`, maybe from earlier weights."""
        self.was_cut_short = True
        if self._average:
            self._average.reset()

    @contextlib.contextmanager
    def around(self, step: int, phase: int) -> Iterator[None]:
        """Encloses the update of the step with this number, which has been charged."""
        is_last = step == self._plan.steps - 1
        if self._corrector:
            self._corrector.measure(step, self._plan.phases[phase])
        with self._divided():
            yield
            if is_last:
                self._apply_accumulated()
        self._after(step, is_last)

    def _after(self, step: int, is_last: bool) -> None:
        if self._average and step in self._snapshots:
            if step == self._snapshots[-1]:  # It may hold another run's, from a checkpoint.
                self._average.reset()
            self._average.add()
        if not (is_last and self._corrector):
            return
        weights, workshop = self._model.trainable_weights, self._optimizer._workshop
        workshop.is_correcting = True
        if self._average:
            self._average.overwrite_weights()
        self._optimizer.finalize_variable_values(weights)
        self._corrector.run(step)
        workshop.is_correcting = False
        if self._optimizer.use_ema:  # Keras will overwrite the weights with these once more.
            averages = [v for v in self._optimizer.variables if v.name.endswith("_average")]
            for average, weight in zip(averages, weights, strict=True):
                average.assign(weight)

    def _apply_accumulated(self) -> None:
        """Keras would never apply the steps that do not fill a round of accumulation."""
        optimizer, weights = self._optimizer, self._model.trainable_weights
        if rounds := optimizer.gradient_accumulation_steps:
            for _ in range(-int(optimizer.variables[0].numpy()) % rounds):
                optimizer._apply_private([tf.zeros_like(each) for each in weights], weights)
