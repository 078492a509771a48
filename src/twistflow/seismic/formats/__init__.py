"""Reading and writing SEG-Y."""
