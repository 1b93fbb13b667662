"""Large photos: reduced copies of them, and the folder that keeps those."""
