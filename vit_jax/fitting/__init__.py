"""A class-balanced linear head on a frozen backbone's features."""
