"""`fusee.Library`."""
