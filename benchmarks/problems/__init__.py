"""Priors, simulators and reference posteriors."""
