"""Calibration checks, posterior predictive checks, plots and reports."""
