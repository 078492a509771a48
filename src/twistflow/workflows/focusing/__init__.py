"""The parts of `focus`: where to simulate next, and how to learn from all the rounds."""
