"""The Flax model. Its modules hold the weights, under the checkpoint's names.

Start at `network.py` for the model, and at `context.py` for how they are run.
"""
