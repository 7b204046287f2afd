"""Keeps several workers on one run. Each check here is made by all of them together.

Claim: the workers together run the mechanism of one device, and one ledger is charged for it.

Argument: they have the same plan, settings and records in the same order, so the shards hold each
unit exactly once, and independent Poisson samples of the shards are a Poisson sample of the whole.
The chief charges its ledger before it joins a step, and no step ends without the chief. The
others keep a copy of its account, for their own checkpoints and statements.

Workers may still compute differently: by their hardware, physical size, transform or class weights.
So each unit's worker is an independent, secret draw, and an added unit moves no other. Dealt by
position, all units after it would change workers, and with that their losses and gradients.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from tf_idp.mechanism.randomness import Entropy, Purpose, Stream
from tf_idp.mechanism.sampling import Members
from tf_idp.privacy.account import Account
from tf_idp.privacy.errors import BudgetExhaustedError, PrivacyError
from tf_idp.training.replicas import Replicas


def refuse_disagreement(replicas: Replicas, facts: Mapping[str, Callable[[], bytes]]) -> None:
    """Compares digests of `facts`, which map what is described to a function that describes it."""
    for what, describe in facts.items() if replicas.workers > 1 else ():
        digest = np.frombuffer(hashlib.sha256(describe()).digest(), np.uint32)
        own = digest.reshape(-1, 2).astype(np.float64)
        if not all(np.array_equal(own, other) for other in replicas.gathered(own)):
            raise PrivacyError(
                f"The workers differ in {what}. Give every worker the same plan, the same "
                "optimizer and all the records, in the same order and without shuffling: each "
                "then samples from its own share."
            )


def own_share(replicas: Replicas, members: Members, entropy: Entropy) -> Members:
    """The units from which this worker samples."""
    if replicas.workers == 1:
        return members
    key = entropy.stream(0, Purpose.SHARDING).words(8).view(np.uint32).tolist()
    stream = Stream(np.random.PCG64DXSM(_from_chief(replicas, key)))
    return members.shard(replicas.worker, replicas.workers, stream)


class StopTogether(keras.callbacks.Callback):
    """Comes last. If a callback stops one worker, the others would wait for it for ever."""

    def __init__(self, replicas: Replicas) -> None:
        super().__init__()
        self._replicas = replicas

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.model.stop_training = anyone(self._replicas, self.model.stop_training)

    on_epoch_end = on_train_batch_end


def anyone(replicas: Replicas, flag: bool) -> bool:
    return (
        flag if replicas.workers == 1 else bool(np.any(replicas.gathered(np.array([[flag, 0.0]]))))
    )


def admit_together(replicas: Replicas, account: Account) -> None:
    """The chief decides for all, and goes on from the furthest step that any worker knows of."""
    if replicas.workers == 1:
        account.admit()
        return
    own = np.array([[account.run.steps, account.is_shared]], np.float64)
    steps, have_ledgers = np.concatenate(replicas.gathered(own)).T
    furthest = int(steps.max())
    if replicas.worker:
        answer = _from_chief(replicas, None)
        if "refusal" in answer:
            kind = BudgetExhaustedError if answer["is_spent"] else PrivacyError
            raise kind(f"The chief refused to train: {answer['refusal']}")
        account.follow(answer)
        return
    try:
        if have_ledgers.any() and not account.is_shared:
            raise PrivacyError(
                "Another worker has a ledger, but only the chief's is charged. Pass ledger= to "
                "the optimizer of worker 0."
            )
        account.admit()
        if furthest > account.run.steps:
            account.skip_to(min(furthest, account.plan.steps))
            account.admit()
    except Exception as error:
        is_spent = isinstance(error, BudgetExhaustedError)
        _from_chief(replicas, {"refusal": str(error), "is_spent": is_spent})
        raise
    _from_chief(replicas, account.lead())


def _from_chief(replicas: Replicas, message: Any) -> Any:
    text = json.dumps(message).encode()
    words = np.frombuffer(text + b" " * (-len(text) % 8), "<u4").reshape(-1, 2)
    return json.loads(replicas.gathered(words.astype(np.float64))[0].astype("<u4").tobytes())
