"""The hot operations as Mosaic GPU kernels for Hopper. They need jax 0.11.2 or newer."""
