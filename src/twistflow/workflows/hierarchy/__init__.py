"""Fitting an x that has parts with one entry for each group of y."""
