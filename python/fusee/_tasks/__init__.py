"""Exports a whole task: the model, its tokeniser, its settings and its limits."""
