"""From a split to batches, for training and for evaluation."""
