"""`python -m bnfold.lint`, which is what the pre-commit hook runs."""

import gc
import sys

from bnfold.lint.cli import COLLECTOR_THRESHOLD, main

# The process ends after `main`, and collecting its syntax trees would take a quarter of the time.
gc.set_threshold(COLLECTOR_THRESHOLD)
status = main()
gc.freeze()
sys.exit(status)
