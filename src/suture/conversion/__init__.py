"""A run of Carrot rules on its own, from input files to an output folder."""
