"""Building a flow for a conditioner, training it, and choosing how it samples."""
