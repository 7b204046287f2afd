"""Keras optimizers that accept gradients only from the private step."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import keras

from tf_idp.correction.fitters import FITTERS
from tf_idp.mechanism import importance as tails
from tf_idp.mechanism.randomness import Entropy
from tf_idp.privacy import arguments
from tf_idp.privacy.account import Account
from tf_idp.privacy.budgets import Name, listed
from tf_idp.privacy.errors import PrivacyError
from tf_idp.privacy.ledger import Ledger, checked_ledger
from tf_idp.privacy.plan import Plan
from tf_idp.storage import checkpoints
from tf_idp.training import hook, learning_rates, lineage
from tf_idp.training.averaging import WeightAverage
from tf_idp.training.compiled import CompiledStep

_GRADIENT_METHODS = ("auto", "vectorized")
_TF_PRIVACY_ARGUMENTS = ("l2_norm_clip", "noise_multiplier", "num_microbatches")


class _Workshop:
    """What an optimizer knows of its model. Keras neither tracks nor saves a plain object."""

    def __init__(self) -> None:
        self._model: weakref.ref[keras.Model] | None = None
        self.compiled: CompiledStep | None = None
        self.input_spec: Any = None
        self.has_read_ledger = False  # Of the checkpoint that is being loaded.
        self.average: WeightAverage | None = None
        # Variables of `label_scale`: the unit in force, and the one found, or 0 before that.
        self.unit: Any = None
        self.found_unit: Any = None
        self.fitters = FITTERS  # An audit puts its attacker in their place.
        self.has_warned_of_pause = False
        self.is_correcting = False  # It stays true after an error or an interrupt.

    @property
    def model(self) -> keras.Model | None:
        return self._model() if self._model else None

    def start(self, model: keras.Model) -> None:
        self._model, self.compiled = weakref.ref(model), None


class PrivateOptimizer(keras.optimizers.Optimizer):
    """Trains with individualized differential privacy, by `plan`.

    Args:
        plan: From `tf_idp.calibrate`. `fit` takes only `PoissonBatches` of this plan.
        importance: INO's importance function: a `BetaTail`, a `CustomTail` or a function for
            one. `None` turns INO off, which gives IDP-SGD. `"auto"` is `None` for a plan with a
            correction, as the default method's are, and `BetaTail()` for other plans.
        physical_batch_size: The most records processed at once. It bounds memory and does not
            change the result. By default it follows from the model's size.
        gradient_method: `"auto"`, or `"vectorized"` to force `tf.vectorized_map`.
        ledger: A `Ledger` shared by all runs on the same data.
        public_layers: Layers, or their names, whose `adapt()` saw only public data.
        secure_randomness: Draws samples and noise from a cryptographic generator, and hardens the
            noise against floating-point attacks. It runs on the host, and is slower.
        seed: For debugging only: it makes the run repeatable, and **not private**.
        **keras_arguments: Those of the Keras optimizer, such as `momentum`. Without a
            `learning_rate`, one is derived from the plan.
    """

    def __init__(
        self,
        plan: Plan | None = None,
        *positional: Any,
        importance: tails.Importance | Callable[[float], float] | str | None = "auto",
        physical_batch_size: int | None = None,
        gradient_method: str = "auto",
        ledger: Ledger | None = None,
        public_layers: Iterable[keras.Layer | str] = (),
        secure_randomness: bool = False,
        seed: int | None = None,
        **keras_arguments: Any,
    ) -> None:
        _require_tensorflow()
        plan = _checked_plan(type(self).__name__, plan, positional, keras_arguments)
        tail = _checked_importance(importance, plan)
        if gradient_method not in _GRADIENT_METHODS:
            raise ValueError(
                f"gradient_method is {gradient_method!r}. Pass one of {listed(_GRADIENT_METHODS)}."
            )
        ledger = None if ledger is None else checked_ledger(ledger)
        if physical_batch_size is not None:
            physical_batch_size = arguments.count("physical_batch_size", physical_batch_size)
        if isinstance(keras_arguments.get("learning_rate"), int):
            keras_arguments["learning_rate"] = float(keras_arguments["learning_rate"])
        has_no_rate = keras_arguments.get("learning_rate") is None
        if has_no_rate:
            keras_arguments.pop("learning_rate", None)
        super().__init__(**keras_arguments)
        if has_no_rate and (rate := learning_rates.derived(self, plan)):
            self.learning_rate = rate
        self._account = Account(plan, ledger)
        self._importance = tail
        self._physical_batch_size = physical_batch_size
        self._gradient_method = gradient_method
        self._public_layers = _names(public_layers)
        self._entropy = _checked_entropy(seed, secure_randomness)
        self._workshop = _Workshop()
        if plan.correction:
            self._workshop.unit = self.add_variable((), "ones", "float32", name="label_unit")
            self._workshop.found_unit = self.add_variable((), "zeros", "float32", name="found_unit")

    @property
    def plan(self) -> Plan:
        """The plan that this optimizer follows."""
        return self._account.plan

    def privacy_spent(self) -> dict[Name, float]:
        """Each group's ε so far, with earlier runs of this model or of a shared ledger."""
        return self._checked_account().epsilons()

    def privacy_statement(self) -> str:
        """What the model guarantees, in plain words. `export` writes the same text."""
        return self._checked_account().statement()[0]

    def use_ledger(self, ledger: Ledger) -> None:
        """Goes on in `ledger`, which takes in what was spent. For use after `load_model`."""
        self._account.use_ledger(checked_ledger(ledger))

    def build(self, variables: Sequence[Any]) -> None:
        """Creates the optimizer's state, with room for the mean of the last steps' weights."""
        super().build(variables)
        if self.plan.correction and not self.use_ema and self._workshop.average is None:
            self._workshop.average = WeightAverage(self, variables)

    def apply(self, grads: Any, trainable_variables: Any = None) -> NoReturn:
        """Refuses, since these gradients did not come through the mechanism."""
        raise PrivacyError(
            f"{type(self).__name__} takes no gradients from outside: they would not be sampled, "
            "clipped, noised or charged. Call model.compile(optimizer=...), then "
            "model.fit(batches), or loop over step = tf_idp.make_train_step(model, batches)."
        )

    def _apply_private(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        if self.loss_scale_factor:  # Keras divides by it, but clipping needed that done earlier.
            gradients = [gradient * self.loss_scale_factor for gradient in gradients]
        super().apply(gradients, variables)

    def _checked_account(self) -> Account:
        """The account, with what other models have since spent on layers that they share."""
        model = self._workshop.model
        if model is not None and model.optimizer is self:
            lineage.enter(model, self._account)
        if keras.ops.convert_to_numpy(self.iterations) > self._account.charged_steps:
            raise PrivacyError(
                "The optimizer has taken more steps than its ledger shows, so it was restored from "
                "a format without the ledger, such as tf.train.Checkpoint. "
                "Save and resume with .keras or .weights.h5 files."
            )
        return self._account

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "plan": self.plan.to_json(),
            "importance": tails.to_config(self._importance),
            "physical_batch_size": self._physical_batch_size,
            "gradient_method": self._gradient_method,
            "public_layers": sorted(self._public_layers),
            "secure_randomness": self._entropy.secure,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        importance = tails.from_config(config["importance"])
        ours = {"plan": Plan.from_json(config["plan"]), "importance": importance}
        return super().from_config(config | ours, custom_objects)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store[checkpoints.LEDGER_KEY] = checkpoints.encoded(self._checked_account())

    def load_own_variables(self, store: Any) -> None:
        keys = list(store.keys())
        if checkpoints.LEDGER_KEY not in keys:
            return  # Starting weights from plain training, whose optimizer state is not ours.
        keys.remove(checkpoints.LEDGER_KEY)
        model = self._workshop.model
        is_new = not self._workshop.has_read_ledger
        if is_new and (stored := checkpoints.decoded(store[checkpoints.LEDGER_KEY])):
            self._account.restore(stored)
            if model is not None:
                lineage.mark_loaded(model, self._account)
        if not self.built and model is not None and len(keys) > len(self.variables):
            self.build(model.trainable_weights)
        super().load_own_variables({key: store[key] for key in keys})


def _require_tensorflow() -> None:
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"Keras is using the {keras.backend.backend()!r} back end, but tf_idp needs "
            "TensorFlow. Set KERAS_BACKEND=tensorflow before Keras is imported."
        )


def _checked_plan(
    name: str, plan: Any, positional: Sequence[Any], keywords: Mapping[str, Any]
) -> Plan:
    old = [key for key in _TF_PRIVACY_ARGUMENTS if key in keywords]
    if old or isinstance(plan, int | float):
        raise TypeError(
            f"{name} takes its privacy settings from a plan, not as "
            f"{', '.join(f'{key}=' for key in old) or 'numbers'}. Write:\n"
            "    plan = tf_idp.Plan.from_noise_multiplier(\n"
            f"        noise_multiplier={keywords.get('noise_multiplier', '...')}, "
            f"l2_norm_clip={keywords.get('l2_norm_clip', '...')}, batch_size=...,\n"
            "        number_of_examples=..., epochs=..., delta=...)\n"
            f"    optimizer = tf_idp.{name}(plan, learning_rate=...)\n"
            "or get the plan from tf_idp.calibrate. Each record is its own microbatch; "
            "physical_batch_size= bounds memory."
        )
    if not isinstance(plan, Plan) or positional:
        raise TypeError(
            f"{name} takes a plan from tf_idp.calibrate, and all else by keyword, as in "
            f"{name}(plan, learning_rate=0.1). Got a {type(plan).__name__} and "
            f"{len(positional)} more positional arguments."
        )
    return plan


def _checked_importance(importance: Any, plan: Plan) -> tails.Importance | None:
    tail = tails.for_plan(importance, plan)
    if tail and any(math.inf in phase.clip_norms.values() for phase in plan.phases):
        raise ValueError("INO needs finite clip norms. Pass importance=None, or change the plan.")
    return tail


def _checked_entropy(seed: int | None, secure: bool) -> Entropy:
    if not isinstance(secure, bool):
        raise TypeError(f"secure_randomness is {secure!r}. Pass True or False.")
    if seed is not None and secure:
        raise ValueError("A run with seed= is not private, let alone secure. Drop one of the two.")
    return Entropy(None if seed is None else arguments.count("seed", seed, least=0), secure)


def _names(layers: Any) -> frozenset[str]:
    layers = [layers] if isinstance(layers, str | keras.Layer) else list(layers or ())
    if not all(isinstance(layer, str | keras.Layer) for layer in layers):
        raise TypeError(f"public_layers is {layers!r}. Pass a list of layers or of their names.")
    return frozenset(layer if isinstance(layer, str) else layer.name for layer in layers)


@functools.cache
def make_keras_optimizer_class(optimizer_class: type, /) -> type[PrivateOptimizer]:
    """Returns the private version of a Keras optimizer class, such as `keras.optimizers.RMSprop`.

    For a class of your own, call this again before loading a model that was saved with it.
    """
    if not (
        isinstance(optimizer_class, type)
        and issubclass(optimizer_class, keras.optimizers.Optimizer)
        and not issubclass(optimizer_class, PrivateOptimizer | keras.optimizers.LossScaleOptimizer)
    ):
        raise TypeError(
            f"Got {optimizer_class!r}. Pass a plain Keras optimizer class, as in "
            "make_keras_optimizer_class(keras.optimizers.RMSprop)."
        )
    name = f"IndividualizedDPKeras{optimizer_class.__name__}"
    body = {"__doc__": PrivateOptimizer.__doc__, "__module__": __name__}
    made = type(name, (PrivateOptimizer, optimizer_class), body)
    is_builtin = optimizer_class.__module__.startswith("keras.")
    package = "tf_idp" if is_builtin else "tf_idp.custom"
    return keras.saving.register_keras_serializable(package)(made)


IndividualizedDPKerasSGD = make_keras_optimizer_class(keras.optimizers.SGD)
IndividualizedDPKerasAdam = make_keras_optimizer_class(keras.optimizers.Adam)
IndividualizedDPKerasAdamW = make_keras_optimizer_class(keras.optimizers.AdamW)
IndividualizedDPKerasAdagrad = make_keras_optimizer_class(keras.optimizers.Adagrad)


def _register_builtin_optimizers() -> None:
    """So that a model saved with any of them loads in a new process."""
    base, wrapper = keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer
    for kind in vars(keras.optimizers).values():
        if isinstance(kind, type) and issubclass(kind, base) and kind not in (base, wrapper):
            make_keras_optimizer_class(kind)


_register_builtin_optimizers()
hook.install(PrivateOptimizer)
