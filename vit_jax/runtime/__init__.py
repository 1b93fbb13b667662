"""What surrounds a running loop: hosts, the lock, signals, checkpoints and reporting."""
