"""The rules. Each `check` turns a trace, or the syntax of a file, into mistakes."""
