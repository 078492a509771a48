"""Pairs, priors and simulators, and the sources through which training gets its pairs."""
