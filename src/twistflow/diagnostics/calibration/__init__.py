"""The tests and metrics of `check`."""
