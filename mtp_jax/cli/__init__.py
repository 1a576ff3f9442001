"""The `mtp-jax` command: one module for each subcommand, and the flags that they share."""
