"""Dumps: files of every layer's activations under fixed names, for people who port the model."""
