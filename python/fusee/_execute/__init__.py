"""Compiles recorded graphs, loads them and runs them on PyTorch's tensors."""
