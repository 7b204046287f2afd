"""Keeps several workers on one run. Each check here is made by all of them together.

Claim: the workers together run the mechanism of one device, and one ledger is charged for it.

Argument: they have the same plan, settings and records in the same order, so the shards hold each
unit exactly once, and independent Poisson samples of the shards are a Poisson sample of the whole.
The chief charges its ledger before it joins a step, and no step ends without the chief.
"""

import hashlib
from collections.abc import Callable, Mapping

import numpy as np

from tf_idp.privacy.account import Account
from tf_idp.privacy.errors import BudgetExhaustedError, PrivacyError
from tf_idp.training.replicas import Replicas

_SPENT, _REFUSED = 1, 2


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


def anyone(replicas: Replicas, flag: bool) -> bool:
    return (
        flag if replicas.workers == 1 else bool(np.any(replicas.gathered(np.array([[flag, 0.0]]))))
    )


def admit_together(replicas: Replicas, account: Account) -> None:
    """Raises on all workers if on any. Else all go on from the furthest step that one knows of."""
    if replicas.workers == 1:
        account.admit()
        return
    try:
        account.admit()
    except Exception as error:
        verdict = _SPENT if isinstance(error, BudgetExhaustedError) else _REFUSED
        replicas.gathered(np.array([[0.0, verdict]]))
        raise
    steps, verdicts = np.concatenate(replicas.gathered(np.array([[account.run.steps, 0.0]]))).T
    if verdicts.any():
        kind = BudgetExhaustedError if verdicts.max() == _SPENT else PrivacyError
        raise kind(f"Worker {verdicts.argmax()} refused to train. Its own error says why.")
    account.skip_to(int(steps.max()))
