"""Seismic modelling and velocity inversion."""
