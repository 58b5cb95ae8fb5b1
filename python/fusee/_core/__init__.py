"""Options, devices, dtypes and frozen weights: what all other packages use."""
