"""The work behind `vit-jax data`: check, prepare and dedup."""
