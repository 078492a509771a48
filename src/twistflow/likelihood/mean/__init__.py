"""The mean of a block given x alone, which is fitted before the entry network."""
