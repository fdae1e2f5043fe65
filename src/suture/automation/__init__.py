"""Work that nobody watches: Carrot's `etl` and `pseudonymise`."""
