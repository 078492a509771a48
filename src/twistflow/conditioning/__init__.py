"""From an observation to the context that a sampler is given."""
