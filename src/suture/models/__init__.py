"""Python models: what one declares, the environment that it needs, and the process that it runs in."""
