"""Takes sources in: stages their text, reads dates and numbers from it, and accounts for every row."""
