"""How a config is read: its keys, their values, overrides and sweeps. The recipes are in `configs`."""
