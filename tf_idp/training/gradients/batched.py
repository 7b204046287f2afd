"""The fastest path: one ordinary forward and backward pass over the whole physical batch.

It is open to models made of Keras's own layers, when `independence` proves that their graph keeps
records apart and every weight has a route. Custom layers are left out because Python code can use
the batch's size in ways that no graph shows. The loss may be anything, so it is still mapped over
the records. Dropout draws one secret mask for the batch, whose rows are independent.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_idp.mechanism.clipping import RecordGradients
from tf_idp.mechanism.mapping import trying_to_vectorize
from tf_idp.training.examples import Example
from tf_idp.training.forward import Forward, Outcome
from tf_idp.training.gradients.independence import record_tensors
from tf_idp.training.gradients.routes import (
    Parts,
    Route,
    Unproven,
    ancestors,
    has_unchecked_segments,
    tidied,
)
from tf_idp.training.gradients.tracing import Graph
from tf_idp.training.layers import all_layers, is_builtin

_SURVEY_SIZE = 1009  # A prime, so that no other axis is mistaken for a multiple of it.


class Batched:
    """Raises `Unproven` for a model that cannot take this path.

    Attributes:
        routes: Each trainable weight's route, by position.
    """

    def __init__(self, forward: Forward, spec: Example, loss_scale: float) -> None:
        self._forward, self._loss_scale = forward, loss_scale
        for layer in all_layers(forward.model):
            if not is_builtin(layer):
                raise Unproven(f"{layer.name!r} runs custom code")
        batch = tf.nest.map_structure(
            lambda each: tf.TensorSpec([_SURVEY_SIZE, *each.shape], each.dtype),
            (spec, tf.TensorSpec([2], tf.int32)),
        )
        self.routes: dict[int, Route] = {}

        def survey(examples: Example, seeds: tf.Tensor) -> Any:
            outcome, routes, slopes = self._passes(examples, seeds)
            self.routes = dict(enumerate(routes))
            return outcome, slopes

        try:
            with trying_to_vectorize():
                traced = tf.function(survey, autograph=False).get_concrete_function(*batch)
        except Unproven:
            raise
        except Exception as error:  # One record's trace succeeded, so batching is at fault.
            raise Unproven(f"its batched trace fails ({type(error).__name__})") from error
        if has_unchecked_segments(traced):
            raise Unproven("its loss or a gradient has a segment sum")

    def outcomes(self, examples: Example, seeds: tf.Tensor) -> Outcome:
        return self._forward.batch(examples, seeds[0], [])[0]

    def parts(self, examples: Example, seeds: tf.Tensor) -> tuple[Outcome, list[Parts]]:
        outcome, routes, slopes = self._passes(examples, seeds)

        def by_record(part: tf.Tensor) -> tf.Tensor:
            return tf.reshape(part, [seeds.shape[0], -1, *part.shape[1:]])

        pairs = zip(routes, slopes, strict=True)
        return outcome, [tuple(map(by_record, route.parts(slope))) for route, slope in pairs]

    def assembled(self, parts: list[Parts]) -> list[RecordGradients]:
        return [self.routes[index].assemble(*each) for index, each in enumerate(parts)]

    def _passes(
        self, examples: Example, seeds: tf.Tensor
    ) -> tuple[Outcome, list[Route], Sequence[Any]]:
        records, variables = seeds.shape[0], self._forward.model.trainable_weights
        weights = [tf.identity(self._forward.own(variable)) for variable in variables]
        with tf.GradientTape() as tape:
            tape.watch(weights)
            stand_ins = list(zip(variables, weights, strict=True))
            outcome, outputs, of_outputs = self._forward.batch(
                examples, seeds[0], stand_ins, self._loss_scale
            )
            # These have the losses' gradients.
            linear = [outputs[i] * tf.stop_gradient(slope) for i, slope in of_outputs.items()]
        if self._forward.read_directly(tape):
            raise Unproven("a weight is also read as a TensorFlow variable")
        inputs = tf.nest.flatten(examples[0])
        held = record_tensors(inputs, _between(inputs, outputs), records)
        if not all(each.name in held and each.shape[0] == records for each in outputs):
            raise Unproven("an output does not have one row for each record")
        graph, routes = Graph(outcome.loss, records, held), []
        for variable, weight in stand_ins:
            try:
                routes.append(graph.route(weight))
            except Unproven as reason:
                raise Unproven(f"{variable.path} has no route: {reason}") from None
        slopes = tape.gradient(linear, [route.output for route in routes]) if linear else [None]
        if any(slope is None for slope in slopes):
            raise Unproven("a gradient is custom, or stopped")
        pairs = zip(map(tf.convert_to_tensor, slopes), routes, strict=True)
        dense = [tidied(slope, route.output, self._loss_scale) for slope, route in pairs]
        return outcome, routes, dense


def _between(inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]) -> list[tf.Operation]:
    """The operations on which the outputs depend, back to the inputs, in the order of making."""
    stop = {each.name for each in inputs}
    found = ancestors(outputs, lambda each: each.name not in stop)
    return [op for op in outputs[0].graph.get_operations() if op in found]
