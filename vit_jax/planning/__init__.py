"""Estimates a step's cost on a TPU slice from the real compiler's output, on a machine with no TPU."""
