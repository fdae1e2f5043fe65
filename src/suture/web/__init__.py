"""The workbench: a local web app for one pipeline. Pages only display and ask; other packages do the work.

`server` starts it and lists the pages, behind the access check in `guard`. Each page is a module named after it, built
from the widgets in `parts` and the data grid in `grid`, which shows `rows`. A page keeps its choices in the `address`.
`actions` has what the pages do, with no UI code.

The Pipeline page has its bindings in `places`, and its tabs in `step_list` (with `flow`, `step_panel` and
`step_forms`), `questions`, `changes` and `cases`. The Scripts page has its editor in `editor`. The Quality page has its
tabs in `ledger`, `findings`, `comparisons` and `checks`, whose counts open `counted_rows`. Results and Schemas use
`traces`, `persons` and `profiles`. A folder with no pipeline gets `starting`.
`samples` lets a page show a sample's target.
"""
