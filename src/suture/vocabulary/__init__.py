"""The OMOP vocabularies: loading an ATHENA download, searching it, and suggesting concepts for local codes."""
