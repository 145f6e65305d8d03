"""The part of `bnfold watch` that needs no PyTorch: run a program, judge its facts, and report."""
