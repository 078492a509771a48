"""Resumable simulation jobs, which run in parts on any executor and write a pairs file."""
