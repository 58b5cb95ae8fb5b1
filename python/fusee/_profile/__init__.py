"""`fusee.explain` and `fusee.benchmark`."""
