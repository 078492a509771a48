"""Samplers of x given a context, with a density where there is one."""
