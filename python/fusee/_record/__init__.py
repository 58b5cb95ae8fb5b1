"""Turns operator calls on fake tensors into graphs."""
