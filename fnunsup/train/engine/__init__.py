"""How `fit` and `sweep` train."""
