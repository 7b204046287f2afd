"""The library's exceptions and warnings."""


class PrivacyError(Exception):
    """A refusal made to keep the privacy guarantee."""


class BudgetExhaustedError(PrivacyError):
    """Training further would take a group over its budget."""


class UnreachableBudgetError(PrivacyError, ValueError):
    """No usable amount of noise meets a budget."""


class PrivacyWarning(UserWarning):
    """Something that leaves the stated guarantee intact, but deserves a look."""
