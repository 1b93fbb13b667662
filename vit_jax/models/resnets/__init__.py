"""The convolutional backbones, and the hybrid's stem."""
