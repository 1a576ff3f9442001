"""Training with optax and Orbax: a backbone from scratch, and the MTP head on a frozen one."""
