"""Readers of pairs and observations, and writers of draws."""
