"""Toy and image problems."""
