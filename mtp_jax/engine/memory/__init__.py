"""How much memory the model needs, and how many slots and pages fit."""
