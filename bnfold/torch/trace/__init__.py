"""Record the operators that a call runs."""
