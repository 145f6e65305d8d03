- id: check-eval
  name: check for train/eval mistakes
  description: Find a forgotten model.eval() and related mistakes in PyTorch scripts and notebooks.
  language: python
  # Without -I, a file of the checked repository named like a standard module would be imported, and so run.
  entry: python -I -m bnfold.lint
  # The linter needs only pathspec, so pip is told to skip the package's other dependencies.
  additional_dependencies: [--no-deps, pathspec>=0.12.1]
  types_or: [python, jupyter]
  # One process sees all the files, so a mistake in a shared helper is reported once.
  require_serial: true
- id: check-model
  name: check the statistics in ONNX models
  description: Find training mode and untrained, cold or broken BatchNorm statistics in committed ONNX files.
  language: python
  entry: bnfold inspect --quiet
  files: (?i)\.onnx$
  # One model at a time is in memory.
  require_serial: true
