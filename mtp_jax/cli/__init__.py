"""The `mtp-jax` command: a module per subcommand."""
