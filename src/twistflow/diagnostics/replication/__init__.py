"""Replicates of an observation, and tests of the observation against them."""
