"""Activations under fixed names, for people who port the model."""
