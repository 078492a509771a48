"""Whether the posterior of one observation is accurate."""
