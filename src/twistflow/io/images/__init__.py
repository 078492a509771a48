"""Image files, TIFF stacks and NIfTI volumes."""
