"""The parts of `distill`: the teacher's batches, and the student's density."""
