"""How often the verdicts of `check` and `check_observation` are correct."""
