"""The triangle of flows and its solvers, on flat rows in model units."""
