"""The risk of a model: which of its layers depend on the mode, and which of those run."""
