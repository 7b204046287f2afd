"""Measurements. A regular package, since Opacus installs another of this name."""
