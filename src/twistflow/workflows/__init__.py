"""`fit` and `distill`: what to build, and what held-out pairs support."""
