"""Turn a trace into the core's graph. `table.py` has a row for each operator without weights."""
