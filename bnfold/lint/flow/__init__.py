"""The abstract interpreter: it follows models and their modes, and records a trace of events."""
