"""Runs a plan's correction: reads the model's outputs on the records, and folds in what is fitted.

Claim: for each group it is the Gaussian mechanism that the plan charges with its last step.

Argument: the model sees each record alone, as in training. The records reach the weights only
through one `NoisySums`, with the plan's noise and each unit's own clip norm, and it runs once for
each charge of that step. Large data is first thinned by Poisson sampling at a public rate, which
can only add privacy. Each unit is on one worker; the workers' sums are added up, with the chief's
noise once, and all of them fit the same numbers from that total.

Claim: `measure` is the sampled Gaussian mechanism that the plan charges for the idle step.

Argument: it draws one Poisson sample at that step's rates, and gives it to one `NoisySums` with
that step's noise and clip norms, all divided by one public number. The step's gradient is made with
clip norms of 0, so no record adds to it.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_idp.correction.outputs import Affine, Outputs
from tf_idp.correction.scales import Scale, find_scale
from tf_idp.correction.sums import NoisySums
from tf_idp.mechanism import mapping, randomness
from tf_idp.mechanism.columns import progress
from tf_idp.mechanism.noise import add_noise, noise_source
from tf_idp.mechanism.randomness import Entropy, Purpose, Stream
from tf_idp.mechanism.sampling import Indices
from tf_idp.privacy.errors import PrivacyError, PrivacyWarning
from tf_idp.privacy.orders import Floats
from tf_idp.privacy.plan import Phase
from tf_idp.training import heads, label_scale
from tf_idp.training.drawing import Drawer, in_order
from tf_idp.training.examples import PUBLIC_RANDOMNESS, Example, raw_writes, unpack
from tf_idp.training.forward import as_batch
from tf_idp.training.replicas import Replicas
from tf_idp.training.scope import RecordScope

_MOST_UNITS, _MOST_NUMBERS = 2**18, 2**23  # Expected in the sample, and among its outputs.
_CHUNK = 512


class Corrector:
    """Making one reads no record, and says at once if an output cannot be corrected.

    Attributes:
        scaled_head: The output that is trained in its labels' unit, if there is one.
    """

    def __init__(
        self,
        model: keras.Model,
        spec: Example,
        drawer: Drawer,
        entropy: Entropy,
        replicas: Replicas,
    ) -> None:
        self._model, self._spec, self._drawer = model, spec, drawer
        self._entropy, self._replicas, self._plan = entropy, replicas, model.optimizer.plan
        self._reasons: list[str] = []
        found = self._heads()
        self._read: Any = _reader(model, spec) if found else None
        self.scaled_head = label_scale.scaled_head(model, found, spec)

    def start_at(self, step: int) -> None:
        """Sets this step, which is not drawn yet, aside for `measure` if the unit is unknown.

        That is the plan's first step, or the first of a new optimizer that takes the run over.
        """
        is_unknown = step == 0 or not self._model.optimizer._workshop.found_unit.numpy()
        is_needed = self.scaled_head and is_unknown and step < self._plan.steps - 1
        self._drawer.idle_step = step if is_needed else None

    def measure(self, step: int, phase: Phase) -> None:
        """Precedes each step, which is of this phase, and spends the idle one."""
        if step != self._drawer.idle_step or not (head := self.scaled_head):
            return
        plan, found = self._plan, Scale()
        rates, norms = in_order(plan, phase.sample_rates), in_order(plan, phase.clip_norms)
        shares = rates * [group.size for group in plan.groups.values()]
        usual = np.average(norms[rates > 0], weights=shares[rates > 0]) if shares.any() else 0.0
        if 0 < usual < np.inf:
            (seen,), sums = self._open(step, [head], rates, norms / usual, phase.noise_std / usual)
            found = find_scale(seen, sums)
        head.fold(Affine(np.full_like(head.scale, found.slope), np.zeros_like(head.scale)))
        self._model.optimizer._workshop.found_unit.assign(found.unit)

    def run(self, step: int) -> None:
        """Follows the plan's last step, whose number is `step`."""
        # Asked again, since a branch whose weights started at zero shows only now.
        if self._read is None or not (found := self._heads()):
            return
        plan, correction = self._plan, self._plan.correction
        most = min(_MOST_UNITS, _MOST_NUMBERS / sum(head.numbers for head in found))
        rate = min(1.0, most / sum(group.size for group in plan.groups.values()))
        clip_norms = in_order(plan, correction.clip_norms)
        outputs, sums = self._open(step, found, rate, clip_norms, correction.noise_std)
        fitters = self._model.optimizer._workshop.fitters
        for head, each in zip(found, outputs, strict=True):
            head.fold(fitters[head.link](each, sums, 1 / len(found)))

    def _open(
        self, step: int, found: Sequence[heads.Head], rates: Any, norms: Floats, noise_std: float
    ) -> tuple[list[Outputs], NoisySums]:
        """The outputs on a Poisson sample, and the only way for them to be released."""
        stream = functools.partial(self._entropy.stream, step)
        sampling = stream(Purpose.CORRECTION_SAMPLING)
        # A group that is left out is not even read, lest one of its records raise an error.
        records, owners, groups = self._drawer.sample(rates * (norms > 0), sampling)
        outputs = self._outputs(found, records, sampling)
        release = functools.partial(self._noisy_total, stream(Purpose.CORRECTION_NOISE))
        return outputs, NoisySums(owners, norms[groups], noise_std, release)

    def _heads(self) -> list[heads.Head]:
        found, reasons = heads.find_heads(self._model, self._spec)
        if reasons and reasons != self._reasons:
            warnings.warn(
                f"{'Some of this' if found else 'This'} model's outputs will not be corrected, "
                f"since {', and '.join(dict.fromkeys(reasons))}. Clipping and unequal budgets "
                "bias them, so do not read them as true risks or costs. If that is as it should "
                "be, calibrate with correction=0, which gives training the whole budget.",
                PrivacyWarning,
                stacklevel=6,
            )
        self._reasons = reasons
        return found

    def _outputs(
        self, found: Sequence[heads.Head], records: Indices, seeds: Stream
    ) -> list[Outputs]:
        """A worker without records reads a made-up one, for the shapes, and drops it."""
        parts: list[list[Outputs]] = []
        chunk = min(_CHUNK, self._drawer.physical_size)
        with progress("Correcting the outputs", len(records)) as bar:
            for start in range(0, max(1, len(records)), chunk):
                some = records[start : start + chunk] if len(records) else np.zeros(1, np.int64)
                examples, _ = self._drawer.examples(some, seeds.words(len(some), 2))
                seen = self._read(examples, tf.constant(seeds.words(len(some), 2)))
                arrays = tf.nest.map_structure(lambda each: np.asarray(each, np.float64), seen)
                parts.append([head.outputs(arrays[head.index]) for head in found])
                bar.update(len(some))
        return [Outputs.joined(each, len(records)) for each in zip(*parts, strict=True)]

    def _noisy_total(self, stream: Stream, own: Floats, noise_std: float) -> Floats:
        if self._replicas.worker == 0:
            source = tf.constant(noise_source(stream, own.size))
            own = add_noise([tf.constant(own)], tf.constant(noise_std, tf.float64), source)[0]
        tables = self._replicas.gathered(np.stack([own, np.zeros_like(own)], axis=1))
        return np.sum(tables, axis=0)[:, 0]


def _reader(model: keras.Model, spec: Example) -> Any:
    """From examples and their seeds to what `Head.outputs` takes, for each of the outputs."""

    def one(example: Example, seed: tf.Tensor) -> list[dict[str, tf.Tensor]]:
        x, y, weights = unpack(as_batch(example))
        with randomness.without_global_seed(), RecordScope(seed):
            predictions = heads.predict(model, x)
        parts = (heads.by_output(model, predictions, each) for each in (predictions, y, weights))
        seen = []
        for output, label, weight in zip(*parts, strict=True):
            named = {"output": output, "label": label, "weight": weight}
            named |= {key: getattr(output, f"_keras_{key}", None) for key in ("logits", "mask")}
            seen.append(
                {k: v[0] for k, v in named.items() if tf.is_tensor(v) and v.dtype != tf.string}
            )
        return seen

    seed = tf.TensorSpec([2], tf.int32)
    traced = tf.function(one, autograph=False).get_concrete_function(spec, seed)
    if ops := randomness.public_randomness(randomness.nodes(traced)):
        raise PrivacyError(
            "In inference, the model " + PUBLIC_RANDOMNESS.format(ops=", ".join(ops))
        )
    if writes := raw_writes(traced):
        raise PrivacyError(
            f"In inference, the model writes to state ({', '.join(writes)}), which would keep what "
            "it saw of the records. Make it a function of its input alone."
        )
    return mapping.over_records(traced)
