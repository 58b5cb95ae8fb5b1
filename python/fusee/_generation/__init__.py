"""`fusee.generate`."""
