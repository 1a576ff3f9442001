"""`mtp-jax doctor`: checks the kernels, the reproducibility promise and a user's checkpoint."""
