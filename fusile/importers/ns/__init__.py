"""NeuralScript: `parser.parse(text_or_bytes)` gives a syntax tree, and `checker.check(tree)` its networks by name."""
