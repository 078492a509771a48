"""The model, and the distributions that it returns."""
