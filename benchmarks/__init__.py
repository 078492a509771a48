"""The measurements in docs/benchmarks.md. `python -m benchmarks` lists them."""
