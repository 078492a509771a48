"""The model file: its stored names, and the migrations between its versions."""
