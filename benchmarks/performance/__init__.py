"""Time, memory and fault tolerance."""
