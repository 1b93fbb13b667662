"""Augmentation. Hosts decode and crop, and devices do the rest."""
