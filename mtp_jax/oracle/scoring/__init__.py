"""Runs the model over outputs, and reduces its logits to evidence about each token."""
