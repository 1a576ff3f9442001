"""The HTTP server behind `mtp-jax serve`. Its routes are public, and none of its Python is.

It uses only the names that `mtp_jax` exports.
"""
