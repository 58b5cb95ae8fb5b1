"""The parts of the `fusee` command that are in Python. `src/cli` has parsed their arguments."""
