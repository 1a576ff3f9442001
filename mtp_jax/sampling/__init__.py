"""Sampling parameters, logits processing, and the draw of each token."""
