"""`python -m mtp_jax` is `mtp-jax`."""

from mtp_jax.cli.main import main

main()
