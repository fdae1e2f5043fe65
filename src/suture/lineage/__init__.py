"""Which columns feed which, across every kind of step, and what follows from knowing it."""
