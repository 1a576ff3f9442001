"""`mtp-jax plan`: works out what a model would need on a GPU, with no GPU and no weights."""
