"""The operations as Pallas Mosaic GPU kernels. They need jax 0.11.2.

Each function has the signature of its method in `Kernels`, and a keyword `interpret` that runs it
in Pallas's interpreter on a CPU. The helpers in `mosaic` explain the terms of the hardware.
"""
