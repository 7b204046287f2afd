"""Uses of the data besides training, each charged to a ledger beforehand."""
