"""Images packed in archives or Parquet files, which `vit-jax data prepare` converts and training refuses.

One pass reads each file from start to end, checks its images and notes where their bytes are. That index
gives the random access that a global shuffle needs.
"""
