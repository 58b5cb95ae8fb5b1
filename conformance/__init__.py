"""Runs PyTorch's own operator samples through Fusee: `python -m conformance`."""
