"""Individualized differential privacy for Keras 3 on TensorFlow.

Planning needs no TensorFlow, so the names that do are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tf_idp import _registration
from tf_idp.privacy.budgets import Group
from tf_idp.privacy.calibration import calibrate
from tf_idp.privacy.errors import BudgetExhaustedError, PrivacyError, PrivacyWarning
from tf_idp.privacy.plan import Correction, Phase, Plan
from tf_idp.storage.ledger import Ledger

if TYPE_CHECKING:
    from tf_idp.evaluation.audit.attacks import attack_model
    from tf_idp.evaluation.audit.canaries import audit_plan
    from tf_idp.evaluation.callback import GroupValidation
    from tf_idp.evaluation.plots import plot_plan
    from tf_idp.evaluation.report import evaluate_groups
    from tf_idp.mechanism.importance import BetaTail, CustomTail
    from tf_idp.privacy.accountant import IndividualizedRdpAccountant
    from tf_idp.privacy.grouping import group_budgets
    from tf_idp.serving.export import export
    from tf_idp.serving.reader import read_statement
    from tf_idp.storage.budget_tables import read_budgets
    from tf_idp.training.batches import PoissonBatches
    from tf_idp.training.conversion import replace_batch_normalization
    from tf_idp.training.gradients.rules import register_gradient_rule
    from tf_idp.training.inspection import check_model
    from tf_idp.training.loop import make_train_step
    from tf_idp.training.optimizers import (
        IndividualizedDPKerasAdagrad,
        IndividualizedDPKerasAdam,
        IndividualizedDPKerasAdamW,
        IndividualizedDPKerasSGD,
        make_keras_optimizer_class,
    )
    from tf_idp.workflows.normalization import noisy_normalization
    from tf_idp.workflows.tuning import tune
    from tf_idp.workflows.validation import noisy_metrics

__version__ = "0.1.0"

__all__ = [
    "BetaTail",
    "BudgetExhaustedError",
    "Correction",
    "CustomTail",
    "Group",
    "GroupValidation",
    "IndividualizedDPKerasAdagrad",
    "IndividualizedDPKerasAdam",
    "IndividualizedDPKerasAdamW",
    "IndividualizedDPKerasSGD",
    "IndividualizedRdpAccountant",
    "Ledger",
    "Phase",
    "Plan",
    "PoissonBatches",
    "PrivacyError",
    "PrivacyWarning",
    "attack_model",
    "audit_plan",
    "calibrate",
    "check_model",
    "evaluate_groups",
    "export",
    "group_budgets",
    "make_keras_optimizer_class",
    "make_train_step",
    "noisy_metrics",
    "noisy_normalization",
    "plot_plan",
    "read_budgets",
    "read_statement",
    "register_gradient_rule",
    "replace_batch_normalization",
    "tune",
]

_LAZY = {
    "IndividualizedRdpAccountant": "privacy.accountant",
    "BetaTail": "mechanism.importance",
    "CustomTail": "mechanism.importance",
    "IndividualizedDPKerasAdagrad": "training.optimizers",
    "IndividualizedDPKerasAdam": "training.optimizers",
    "IndividualizedDPKerasAdamW": "training.optimizers",
    "IndividualizedDPKerasSGD": "training.optimizers",
    "PoissonBatches": "training.batches",
    "check_model": "training.inspection",
    "register_gradient_rule": "training.gradients.rules",
    "GroupValidation": "evaluation.callback",
    "evaluate_groups": "evaluation.report",
    "plot_plan": "evaluation.plots",
    "export": "serving.export",
    "make_keras_optimizer_class": "training.optimizers",
    "make_train_step": "training.loop",
    "replace_batch_normalization": "training.conversion",
    "group_budgets": "privacy.grouping",
    "read_budgets": "storage.budget_tables",
    "read_statement": "serving.reader",
    "tune": "workflows.tuning",
    "noisy_metrics": "workflows.validation",
    "noisy_normalization": "workflows.normalization",
    "audit_plan": "evaluation.audit.canaries",
    "attack_model": "evaluation.audit.attacks",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tf_idp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tf_idp.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_registration.register_with_keras()
