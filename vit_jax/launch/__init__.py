"""Runs training on Cloud TPU: creates slices with gcloud, ships the code, and supervises the run."""

from vit_jax import moved

moved.keep_attributes(__name__)
