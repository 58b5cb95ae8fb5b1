"""Users' operators and kernels."""
