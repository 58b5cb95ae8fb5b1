"""Text in and out of files that were built for a task. It needs no PyTorch."""
