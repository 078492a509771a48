"""The learned likelihood p(y | x), and its fitting."""
