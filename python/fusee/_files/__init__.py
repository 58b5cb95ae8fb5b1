"""`fusee.export` and `fusee.load`."""
