"""The public functions that examine bound data outside a run."""
