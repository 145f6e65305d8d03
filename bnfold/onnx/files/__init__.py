"""Open and write model files."""
