"""The database directory: the example store, and the model file that is derived from it."""
