"""`mtp-jax bench`: times the engine against its memory roofline and transformers, or a server."""
