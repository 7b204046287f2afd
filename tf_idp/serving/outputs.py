"""What a served model answers: which outputs, under which names, and how much of each."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_idp.privacy import arguments
from tf_idp.privacy.budgets import listed
from tf_idp.serving import scores

_MOST_DECIMALS = 15


class _Output(NamedTuple):
    tensor: tf.Tensor
    loss: Any


class Answers:
    """Turns what a model returns into what is served, by `export`'s options.

    Attributes:
        applied: After a call, each served output's options.
    """

    def __init__(self, outputs: Any, labels_only: Any, top_k: Any, decimals: Any) -> None:
        self._names = None if outputs is None else _checked_names(outputs)
        self._options = {
            "labels_only": _checked_labels_only(labels_only),
            "top_k": _checked_counts("top_k", top_k, least=1),
            "decimals": _checked_counts("decimals", decimals, least=0),
        }
        self.applied: dict[str, dict[str, Any]] = {}

    def __call__(self, model: keras.Model, returned: Any) -> Any:
        """The model's own structure where that is flat and kept whole, else a dict by name."""
        outputs = self._chosen(_outputs_of(model, returned))
        self.applied = self._options_for(outputs)
        served: dict[str, tf.Tensor] = {}
        for name, output in outputs.items():
            for key, tensor in _reduced(name, output, **self.applied[name]).items():
                if key in served:
                    raise ValueError(f"Two outputs would be named {key!r}. Rename with outputs=.")
                served[key] = tensor
        if self._names is None and list(served) == list(outputs) and _is_flat(returned):
            return tf.nest.pack_sequence_as(returned, list(served.values()))
        return served

    def _chosen(self, outputs: dict[str, _Output]) -> dict[str, _Output]:
        if self._names is None:
            return outputs
        _refuse_unknown("outputs", self._names, outputs)
        return {served: outputs[own] for own, served in self._names.items()}

    def _options_for(self, outputs: dict[str, _Output]) -> dict[str, dict[str, Any]]:
        floating = [name for name, output in outputs.items() if output.tensor.dtype.is_floating]
        applied: dict[str, dict[str, Any]] = {
            name: {"labels_only": False, "top_k": None, "decimals": None} for name in outputs
        }
        for option, value in self._options.items():
            if value is None:
                continue
            if not floating:
                raise ValueError(f"{option} needs scores, but no output is a float. Leave it out.")
            by_name = value if isinstance(value, dict) else dict.fromkeys(floating, value)
            _refuse_unknown(option, by_name, floating)
            for name, each in by_name.items():
                applied[name][option] = each
        return applied


def by_name(model: keras.Model, returned: Any) -> dict[str, Any]:
    """Outputs named by their dict keys, their layers or their positions."""
    leaves = [leaf for leaf in _leaves(returned) if leaf[1] is not None]
    if any(isinstance(part, str) for path, _ in leaves for part in path):
        names = ["_".join(map(str, path)) for path, _ in leaves]
    else:
        names = getattr(model, "output_names", None) or []
        names = [] if len(leaves) == 1 else names
    if len(set(names)) != len(leaves):
        names = [f"output_{index}" for index in range(len(leaves))]
    return {name: tensor for name, (_, tensor) in zip(names, leaves, strict=True)}


def _leaves(returned: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """In TensorFlow's order, which for an `OrderedDict` is not Keras's."""
    plain = dict(returned) if isinstance(returned, Mapping) else returned
    return keras.tree.flatten_with_path(plain)


def _is_flat(returned: Any) -> bool:
    return all(len(path) <= 1 and leaf is not None for path, leaf in _leaves(returned))


def _outputs_of(model: keras.Model, returned: Any) -> dict[str, _Output]:
    tensors = by_name(model, returned)
    for name, tensor in tensors.items():
        if not isinstance(tensor, tf.Tensor):
            raise ValueError(
                f"Output {name!r} is a {type(tensor).__name__}, which TF Serving cannot return. "
                "Have the model return dense tensors."
            )
    losses = _losses(model, list(tensors))
    return {name: _Output(tensor, losses.get(name)) for name, tensor in tensors.items()}


def _losses(model: keras.Model, names: list[str]) -> dict[str, Any]:
    """Each output's compiled loss, as far as it can be told."""
    loss = getattr(model, "loss", None)
    if isinstance(loss, Mapping):
        found = by_name(model, loss)
        return {names[0]: found.popitem()[1]} if len(names) == len(found) == 1 else found
    flat = keras.tree.flatten(loss) if isinstance(loss, list | tuple) else [loss]
    if len(flat) == 1:
        return dict.fromkeys(names, flat[0])
    return dict(zip(names, flat, strict=True)) if len(flat) == len(names) else {}


def _reduced(
    name: str, output: _Output, *, labels_only: bool, top_k: int | None, decimals: int | None
) -> dict[str, tf.Tensor]:
    values = output.tensor
    if values.dtype in (tf.float16, tf.bfloat16):  # TF Serving's REST interface has neither.
        values = tf.cast(values, tf.float32)

    def shown(values: tf.Tensor) -> tf.Tensor:
        if decimals is None:
            return values
        return scores.rounded(values, min(decimals, _MOST_DECIMALS))

    if not labels_only and top_k is None:
        return {name: shown(values)}
    classes = scores.classes_of(values, output.loss)
    if classes is None:
        raise ValueError(
            f"By its activation and loss, output {name!r} holds no class scores, so it has no "
            "labels. Round it with decimals=, and name the outputs that do have classes, as in "
            "labels_only=['kind'] or top_k={'kind': 2}. Or end it with a sigmoid or softmax."
        )
    if top_k is None:
        return {f"{name}_labels": scores.labels(values, classes)}
    columns = scores.width(values)
    if columns is not None and (columns == 1 or top_k > columns):
        remedy = "Use labels_only=True alone" if columns == 1 else f"Pass at most {columns}"
        raise ValueError(f"top_k is {top_k}, but output {name!r} is {columns} wide. {remedy}.")
    labels, best = scores.best(values, top_k)
    return {f"{name}_labels": labels} | ({} if labels_only else {f"{name}_scores": shown(best)})


def _checked_names(outputs: Any) -> dict[str, str]:
    names = (
        outputs if isinstance(outputs, Mapping) else {n: n for n in _strings("outputs", outputs)}
    )
    served = _strings("outputs", list(names.values()))
    if not served or len(set(served)) < len(served):
        raise ValueError(f"outputs is {outputs!r}. Pass at least one name, and none twice.")
    return dict(names)


def _checked_labels_only(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value or None
    if isinstance(value, Mapping):
        value = [name for name, is_on in value.items() if is_on]
    return dict.fromkeys(_strings("labels_only", value), True)


def _checked_counts(option: str, value: Any, least: int) -> Any:
    if isinstance(value, Mapping):
        return {key: arguments.count(f"{option}[{key!r}]", n, least) for key, n in value.items()}
    return None if value is None else arguments.count(option, value, least)


def _strings(option: str, value: Any) -> list[str]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Collection) or not all(isinstance(n, str) and n for n in names):
        raise TypeError(f"{option} is {value!r}. Pass the names of outputs.")
    return list(names)


def _refuse_unknown(option: str, names: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{option} names {listed(unknown)}. Choose from {listed(known)}.")
