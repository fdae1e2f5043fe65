"""Data quality: checking a target, profiling a source, and comparing the two.

- `checks` runs `suture check`, and writes its results in the Data Quality Dashboard's format.
- `cases` runs `suture pipeline test`.
- `scan` runs `suture scan`: `profiling` computes the profile, and `scan_report` writes it as a workbook.
- `reconcile` compares a source with its target.
- `comparing_tables` finds the rows that only one of two tables has, for `suture display diff`.
- `report` puts all the results on one page, with small counts hidden.
"""
