"""The linter's abstract interpreter. It follows models and their modes, and records events."""
