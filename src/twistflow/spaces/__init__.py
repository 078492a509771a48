"""The description of one x or y: its shape, its names, and its transforms to model units."""
