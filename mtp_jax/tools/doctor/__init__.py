"""Checks of an installation: the kernels, the promise, and a checkpoint of the user's."""
