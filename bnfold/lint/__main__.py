import gc
import sys

from bnfold.lint.cli import COLLECTOR_THRESHOLD, main

# The process ends after `main`, so its syntax trees are not worth collecting. That would take a quarter of the time.
gc.set_threshold(COLLECTOR_THRESHOLD)
status = main()
gc.freeze()
sys.exit(status)
