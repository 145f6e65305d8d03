"""Find where a module can be folded without changing any call that its examples did not make."""
