"""Checks a compiled model, and builds its step once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tf_idp.mechanism import randomness
from tf_idp.training import checks, label_scale
from tf_idp.training.examples import Example
from tf_idp.training.feed import Batch, Piece
from tf_idp.training.fitness import Fitness, Limits
from tf_idp.training.forward import Forward
from tf_idp.training.gradients import paths
from tf_idp.training.logs import Tally, TrainingLogs
from tf_idp.training.pieces import PiecewiseStep
from tf_idp.training.replicas import Mirrored, Replicas
from tf_idp.training.step import Settings, Step, Sums

if TYPE_CHECKING:
    from tf_idp.training.optimizers import PrivateOptimizer

_MOST_TRIED = 2048


def checked_paths(
    model: keras.Model,
    optimizer: "PrivateOptimizer",
    spec: Example,
    in_transform: Sequence[keras.Layer],
    replicas: Replicas,
) -> tuple[list[tuple[Forward, paths.Choice]], Limits]:
    """Builds and checks the model, and chooses how each device gets its per-record gradients."""
    numbers = range(len(replicas.devices)) if isinstance(replicas, Mirrored) else [None]
    unit = label_scale.unit_variable(model, optimizer)
    forwards = [Forward(model, number, unit=unit) for number in numbers]
    try:
        with replicas.scope():
            forwards[0].build(spec)
        traced = forwards[0].traced(spec)
    except Exception:
        # A finding is the likely cause, and comes with a remedy.
        checks.refuse(checks.layer_findings(model, optimizer._public_layers, in_transform))
        raise
    findings = checks.layer_findings(model, optimizer._public_layers, in_transform)
    findings += checks.traced_findings(forwards[0], traced, spec)
    checks.refuse(findings + checks.loss_findings(forwards[0], spec))
    casts = (node for node in randomness.nodes(traced) if node.op == "Cast")
    if any(node.attr["SrcT"].type == tf.string.as_datatype_enum for node in casts):
        raise TypeError("The model or its loss gets text where it needs numbers. Encode the text.")
    if not model.trainable_weights:
        raise ValueError("The model has no trainable weights. Unfreeze some of its layers.")
    scale, fast = optimizer.loss_scale_factor or 1, optimizer._gradient_method == "auto"
    chosen = [(f, paths.choose(f, spec, traced, loss_scale=scale, fast=fast)) for f in forwards]
    return chosen, Limits.of(model, traced)


class CompiledStep:
    """A checked model's step and logs, traced once for each size of physical batch.

    Attributes:
        step: The whole step for a batch of records that is one physical batch, as a `tf.function`.
        fitness: Tells which examples the model can learn from. It is traced only if it is asked.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: "PrivateOptimizer",
        spec: Example,
        in_transform: Sequence[keras.Layer],
        replicas: Replicas,
    ) -> None:
        chosen, limits = checked_paths(model, optimizer, spec, in_transform, replicas)
        variables = list(model.trainable_weights)
        if not optimizer.built:
            with replicas.scope():
                optimizer.build(variables)
        steps = [Step(each, path.per_record, optimizer._importance) for each, path in chosen]

        def apply(gradients: Sums) -> None:
            optimizer._apply_private(gradients, variables)

        def whole(piece: Piece, settings: Settings, noise: tf.Tensor) -> tuple[Any, ...]:
            penalty = steps[0].forward.penalty()
            gradients, outcome, finite = steps[0].whole(piece, settings, noise)
            apply(gradients)
            return outcome, finite, penalty

        self.choice = chosen[0][1]
        self.fitness = Fitness(
            self.choice.per_record,
            spec,
            limits,
            _trial_size(optimizer, self.choice, replicas),
            xla=bool(model.jit_compile),
        )
        self.key = self.key_of(model, spec)
        self.logs = TrainingLogs(model, chosen[0][0].unit)
        # Run eagerly, `tf.vectorized_map` would trace the model again at every step.
        self.step = tf.function(whole, jit_compile=bool(model.jit_compile), autograph=False)
        self._piecewise = functools.partial(PiecewiseStep, steps, replicas, self.logs, apply)
        self._is_eager, self._is_local = model.run_eagerly, not isinstance(replicas, Mirrored)
        self._traces: dict[tuple[bool, int], Any] = {}

    @staticmethod
    def key_of(model: keras.Model, spec: Example) -> Any:
        """What a trace depends on that can change without `compile`."""
        trainable = [id(variable) for variable in model.trainable_weights]
        return id(model), trainable, spec, model.jit_compile, model.run_eagerly

    def prepared(
        self, batch: Batch, settings: Settings, *, by_person: bool
    ) -> Callable[[Tally], Tally]:
        """The function that takes the step. Tracing runs nothing, so it costs no budget."""
        piece, is_whole = batch.pieces[0], self._is_local and len(batch.pieces) == 1
        key = is_whole and not by_person, piece.shares.shape[0]
        if key not in self._traces:
            inputs = piece, settings, batch.noise
            self._traces[key] = self._logged(*inputs) if key[0] else self._piecewise(piece)
        traced = self._traces[key]
        if not key[0]:
            return traced.prepared(batch, settings)
        return lambda tally: traced(tally._replace(logs={}), piece, settings, batch.noise)

    def _logged(self, *inputs: Any) -> Any:
        step = self.step.get_concrete_function(*inputs)

        def logged(tally: Tally, piece: Piece, settings: Settings, noise: tf.Tensor) -> Tally:
            return self.logs.update(tally, piece, *step(piece, settings, noise))

        if self._is_eager:
            return logged
        traced = tf.function(logged, autograph=False)
        return traced.get_concrete_function(self.logs.empty(), *inputs)


def _trial_size(optimizer: "PrivateOptimizer", choice: paths.Choice, replicas: Replicas) -> int:
    """A number of records that needs no more memory than a device's part of a step."""
    usual = min(phase.batch_size for phase in optimizer.plan.phases)
    share = math.ceil(usual / (replicas.workers * len(replicas.devices)))
    return min(share, optimizer._physical_batch_size or choice.physical_size, _MOST_TRIED)


def compiled_step(
    model: keras.Model,
    optimizer: "PrivateOptimizer",
    spec: Example,
    in_transform: Sequence[keras.Layer],
    replicas: Replicas,
) -> CompiledStep:
    kept = optimizer._workshop.compiled
    if kept is None or kept.key != CompiledStep.key_of(model, spec):
        kept = CompiledStep(model, optimizer, spec, in_transform, replicas)
        optimizer._workshop.compiled = kept
    else:
        checks.refuse(checks.layer_findings(model, optimizer._public_layers, in_transform))
    optimizer._workshop.input_spec = spec[0]
    return kept
