"""Programs that do Suture's jobs another way, to be timed beside it."""
