"""Budgets, accounting, plans and ledgers. Imports no TensorFlow and touches no files."""
