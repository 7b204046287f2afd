"""Compares the methods by the accuracy that each group gets."""
