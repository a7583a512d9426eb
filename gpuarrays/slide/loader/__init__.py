"""Batches of patches, for training and inference."""
