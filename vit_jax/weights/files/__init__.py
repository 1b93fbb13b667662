"""Getting named tensors out of a file, a folder or the Hugging Face Hub."""
