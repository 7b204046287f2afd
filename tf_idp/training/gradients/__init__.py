"""Per-record gradients: the way chosen for each weight, and the map over records."""
