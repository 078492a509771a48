"""Priors of velocity models: generated geology, and crops of the user's models."""
