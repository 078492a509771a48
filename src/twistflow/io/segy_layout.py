"""SEG-Y defaults that the commands and the seismic package share, with no slow imports."""

# The standard trace header's bytes for the source's X, the receiver's X and the coordinate scalar.
SOURCE_BYTE, RECEIVER_BYTE, SCALAR_BYTE = 73, 81, 71
