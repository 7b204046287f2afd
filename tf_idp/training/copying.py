"""Copies a model with its state, while some of its layers are exchanged for others.

Sequential and functional models are opened and wired again. Any other layer is copied whole, from
its config, as Keras would load it; the layers inside it cannot be exchanged.
"""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from tf_idp.training.layers import all_layers

Pair = tuple[keras.Layer, keras.Layer]


@dataclasses.dataclass(frozen=True)
class Copy:
    """A model's copy.

    Attributes:
        pairs: Each of the original's layers, at any depth, with the one that stands for it.
    """

    model: keras.Model
    pairs: list[Pair]


def copy_model(model: keras.Model, substitutes: Mapping[keras.Layer, keras.Layer]) -> Copy:
    """Copies `model`. Substitutes are built, where they can be put in, but get no weights."""
    copier = _Copier(substitutes)
    with keras.saving.custom_object_scope(_custom_objects(model)):
        result = copier.copy(model)
    if not result.built:
        with _explained(model):
            result.build_from_config(model.get_build_config())
    pairs = list(copier.wired)
    for old, new in copier.whole:
        with _explained(old):
            pairs += _copy_state(old, new)
    _refuse_untied(pairs)
    # Setting a layer's flag sets all those inside it, so outer layers go first.
    for old, new in sorted(pairs, key=lambda pair: -len(all_layers(pair[0]))):
        new.trainable = old.trainable
    for old, new in copier.whole:
        for source, target in zip(old.weights, new.weights, strict=True):
            target.trainable = source.trainable
    return Copy(result, pairs)


class _Copier:
    """Copies each layer once, so that shared layers stay shared."""

    def __init__(self, substitutes: Mapping[keras.Layer, keras.Layer]) -> None:
        self._substitutes = substitutes
        self._made: dict[int, Any] = {}
        self.wired: list[Pair] = []
        self.whole: list[Pair] = []

    def copy(self, old: Any) -> Any:
        if id(old) not in self._made:
            self._made[id(old)] = self._made_from(old)
        return self._made[id(old)]

    def _made_from(self, old: Any) -> Any:
        if not isinstance(old, keras.Layer):  # An operation, such as x + y.
            return type(old).from_config(old.get_config())
        if isinstance(old, keras.layers.Lambda):  # It has no state, and its config loses globals.
            return old
        new = self._substitutes[old] if old in self._substitutes else self._opened(old)
        if new is not None:
            self.wired.append((old, new))
            return new
        with _explained(old):
            config = old.get_config()
            if "activation" in config and callable(getattr(old, "activation", None)):
                config["activation"] = old.activation
            new = type(old).from_config(config)
        self.whole.append((old, new))
        return new

    def _opened(self, old: keras.Layer) -> keras.Layer | None:
        if type(old) is keras.layers.TimeDistributed:
            return type(old)(self.copy(old.layer), name=old.name, dtype=old.dtype_policy)
        if isinstance(old, keras.Sequential) and _inherits(old, "__init__"):
            first = [_input_like(each) for each in getattr(old, "inputs", [])]
            return type(old)([*first, *map(self.copy, old.layers)], name=old.name)
        if not isinstance(old, keras.Function):
            return None
        if _inherits(old, "__init__"):
            return self._rewired(old, type(old))
        # A class that wires itself, as KerasHub's do, would load with its own layers again.
        has_substitutes = any(layer in self._substitutes for layer in all_layers(old))
        if has_substitutes and _inherits(old, "call", "compute_loss", "train_step"):
            return self._rewired(old, keras.Model)
        return None

    def _rewired(self, old: keras.Model, kind: Callable[..., keras.Model]) -> keras.Model:
        exchanged = {id(each) for each in self._substitutes.values()}

        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if id(layer) in exchanged:  # It need not take the original's `training` and `mask`.
                return layer(args[0] if args else kwargs["inputs"])
            return layer(*args, **kwargs)

        view = keras.Model(old.input, old.output)  # `clone_model` would compile a compiled one.
        sources = [each for each in view.layers if isinstance(each, keras.layers.InputLayer)]
        fresh = {id(each.output): type(each).from_config(each.get_config()) for each in sources}
        inputs = keras.tree.map_structure(lambda each: fresh[id(each)].output, view.input)
        wired = keras.models.clone_model(view, inputs, self.copy, call)
        return kind(wired.input, wired.output, name=old.name)


def _inherits(layer: keras.Layer, *methods: str) -> bool:
    return all(getattr(type(layer), name).__module__.startswith("keras.") for name in methods)


def _input_like(tensor: keras.KerasTensor) -> keras.KerasTensor:
    kinds = {"sparse": tensor.sparse, "ragged": tensor.ragged}
    return keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype, name=tensor.name, **kinds)


def _custom_objects(model: keras.Model) -> dict[str, Any]:
    """The model's own classes and activations, which thus need not be registered."""
    layers = all_layers(model)
    used = [*map(type, layers), *(getattr(layer, "activation", None) for layer in layers)]
    return {
        keras.saving.get_registered_name(each): each
        for each in used
        if hasattr(each, "__name__") and not getattr(each, "__module__", "").startswith("keras.")
    }


def _copy_state(old: keras.Layer, new: keras.Layer) -> list[Pair]:
    pairs = list(zip(all_layers(old), all_layers(new), strict=True))
    for source, target in pairs:
        if type(source) is not type(target):
            raise ValueError("its config makes other layers than it has")
        if getattr(source, "lora_enabled", False) and not target.lora_enabled:
            target.enable_lora(source.lora_rank, source.lora_alpha)
    for source, target in pairs:  # As in saving, for state that is no weight.
        store: dict[str, Any] = {}
        source.save_own_variables(store)
        target.load_own_variables(store)
        if hasattr(source, "save_assets"):
            with tempfile.TemporaryDirectory() as folder:
                source.save_assets(folder)
                target.load_assets(folder)
    for weight, copied in zip(old.weights, new.weights, strict=True):
        copied.assign(weight)  # Saving merges LoRA's factors into their kernel.
    return pairs


def _refuse_untied(pairs: list[Pair]) -> None:
    copies: dict[int, keras.Layer] = {}
    for old, new in pairs:
        if copies.setdefault(id(old), new) is not new and old.weights:
            raise ValueError(
                f"{old.name!r} is shared with the inside of a custom layer, and a copy would untie "
                "its weights. Convert the parts of the model before you join them."
            )


@contextlib.contextmanager
def _explained(layer: keras.Layer) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"{type(layer).__name__} {layer.name!r} cannot be copied from its config. Give it the "
            "get_config, from_config and build that saving it would need, or convert the models "
            "inside it before you pass them in, or set trainable = False on its BatchNormalization "
            f"layers yourself. The cause was {type(error).__name__}: {error}"
        ) from error
