"""Networks that predict velocities."""
