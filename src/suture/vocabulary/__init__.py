"""The OMOP vocabularies: loading an ATHENA download, searching it, and suggesting concepts for local codes.

Loading: `athena` fills a DuckDB file from the download that `athena_files` reads.
Searching: `search` is the entry point. It parses a text (`text` and `labels`, with the `lexicon`), gets
candidates from the `index` and ranks them (`scoring`, and optionally `embeddings`).
Suggesting: `suggestions` searches for each code of a list that `codes` reads. It also goes by the code's `results`
and their `units`, and by the `precedents` that the site has approved.
"""
