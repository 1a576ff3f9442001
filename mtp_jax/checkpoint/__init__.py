"""Checkpoints in the published layouts: finding, checking, loading and saving them."""
