"""The engine: two jitted programs over one state, and the plain Python that drives them."""
