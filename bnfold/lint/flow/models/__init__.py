"""What a model is made of: its layers, which of them depend on the mode, and which of them run."""
