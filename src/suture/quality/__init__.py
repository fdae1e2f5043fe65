"""The quality checks of an OMOP target, and the profile of a source."""
