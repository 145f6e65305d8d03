"""`bnfold watch` and `bnfold.watch()`: find train/eval mistakes in a running PyTorch program.

Inside the program, `watcher` sees each module call, `history` follows the calls to their backward
passes, `candidates` tells mistakes from deliberate uses, and `findings` words them. The command
itself is `cli`, `program` and `reporting`, which never import PyTorch.
"""
