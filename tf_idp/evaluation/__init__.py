"""Per-group reports and plots."""
