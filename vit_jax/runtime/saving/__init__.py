"""Checkpoints: writing them, finding them, and reading them as a state or as weights."""
