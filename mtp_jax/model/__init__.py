"""The Flax model: the weights, under the checkpoint's names, and the maths of each layer."""
