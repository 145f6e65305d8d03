"""`bnfold watch`: run a program, and judge what its models did. Standard library only."""
