"""Evaluators for the likelihood and the conditioners in model files of formats 1 and 2.

Their constants are part of those formats: changing one changes the draws of stored models.
"""
