"""Training with optax and Orbax: the backbone from scratch, and the MTP head on a frozen one."""
