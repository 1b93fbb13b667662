"""Keeps a launch running, and remembers it between commands."""
