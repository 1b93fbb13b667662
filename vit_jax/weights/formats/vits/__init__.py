"""The ViTs of transformers and timm. Each library has a table of families, and code that follows it."""
