"""Evaluators: parameters to metrics. Each scores every example exactly once."""
