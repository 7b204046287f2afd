"""Checks a compiled model, and builds its step once."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tf_idp.mechanism import randomness
from tf_idp.training import checks
from tf_idp.training.examples import Example
from tf_idp.training.forward import Forward
from tf_idp.training.gradients import paths
from tf_idp.training.gradients.mapped import Mapped
from tf_idp.training.logs import TrainingLogs
from tf_idp.training.step import PrivateStep, Settings, Slots

if TYPE_CHECKING:
    from tf_idp.training.optimizers import PrivateOptimizer


def checked_path(
    model: keras.Model,
    optimizer: "PrivateOptimizer",
    spec: Example,
    in_transform: Sequence[keras.Layer],
) -> tuple[Forward, paths.Choice]:
    """Builds and checks the model, and chooses how to get its per-record gradients."""
    forward = Forward(model)
    scale, fast = optimizer.loss_scale_factor or 1, optimizer._gradient_method == "auto"
    try:
        forward.build(spec)
        mapped = Mapped(forward, spec, loss_scale=scale, fast=fast)
    except Exception:
        # A finding is the likely cause, and comes with a remedy.
        checks.refuse(checks.layer_findings(model, optimizer._public_layers, in_transform))
        raise
    findings = checks.layer_findings(model, optimizer._public_layers, in_transform)
    checks.refuse(findings + checks.traced_findings(forward, mapped.traced, spec))
    casts = (node for node in randomness.nodes(mapped.traced) if node.op == "Cast")
    if any(node.attr["SrcT"].type == tf.string.as_datatype_enum for node in casts):
        raise TypeError("The model or its loss gets text where it needs numbers. Encode the text.")
    if not model.trainable_weights:
        raise ValueError("The model has no trainable weights. Unfreeze some of its layers.")
    return forward, paths.choose(forward, mapped, spec, loss_scale=scale, fast=fast)


class CompiledStep:
    """A checked model's step and logs, traced once for each padded size."""

    def __init__(
        self,
        model: keras.Model,
        optimizer: "PrivateOptimizer",
        spec: Example,
        in_transform: Sequence[keras.Layer],
    ) -> None:
        forward, choice = checked_path(model, optimizer, spec, in_transform)
        if not optimizer.built:
            optimizer.build(model.trainable_weights)

        self.choice = choice
        self.key = self.key_of(model, spec)
        self.logs = TrainingLogs(model)
        self.physical_size = optimizer._physical_batch_size or choice.physical_size
        # Run eagerly, `tf.vectorized_map` would trace the model again at every step.
        self.step = tf.function(
            PrivateStep(forward, choice.per_record, optimizer).__call__,
            jit_compile=bool(model.jit_compile),
            autograph=False,
        )
        self._eager = model.run_eagerly
        self._by_shape: dict[tuple[int, ...], Callable[..., Any]] = {}

    @staticmethod
    def key_of(model: keras.Model, spec: Example) -> Any:
        """What a trace depends on that can change without `compile`."""
        trainable = [id(variable) for variable in model.trainable_weights]
        return id(model), trainable, spec, model.jit_compile, model.run_eagerly

    def traced_for(self, *inputs: Any) -> Callable[..., Any]:
        """The function that takes a step on (state, slots, settings, noise seeds) like these.

        It returns what `TrainingLogs.update` does. Tracing runs nothing, so it costs no budget.
        """
        shape = tuple(inputs[1].present.shape)
        if shape not in self._by_shape:
            step = self.step.get_concrete_function(*inputs[1:])

            def logged(state: Any, slots: Slots, settings: Settings, noise_seeds: Any) -> Any:
                return self.logs.update(state, slots, step(slots, settings, noise_seeds))

            traced = tf.function(logged, autograph=False).get_concrete_function
            self._by_shape[shape] = logged if self._eager else traced(*inputs)
        return self._by_shape[shape]


def compiled_step(
    model: keras.Model,
    optimizer: "PrivateOptimizer",
    spec: Example,
    in_transform: Sequence[keras.Layer],
) -> CompiledStep:
    kept = optimizer._workshop.compiled
    if kept is None or kept.key != CompiledStep.key_of(model, spec):
        kept = optimizer._workshop.compiled = CompiledStep(model, optimizer, spec, in_transform)
    else:
        checks.refuse(checks.layer_findings(model, optimizer._public_layers, in_transform))
    optimizer._workshop.input_spec = spec[0]
    return kept
