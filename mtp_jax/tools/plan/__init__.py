"""What a model would need on a GPU that is not at hand."""
