"""Records, during a run, where each target row came from and where each source row fell out.

`tracker` is what a run talks to. It applies each change through `statements` and `following`, which have `queries` add
the origin to a statement's query and `drops` find the clause that left a row out. `recorder` keeps what they find.
`writes` applies the changes of other kinds of step, and `places` finds their lines. `text` cuts and runs pieces of a
statement, and `tables` knows what each table holds. Before publishing, `settling` works out the ledger from all that
was recorded. `finding` gives the statements and source lines behind origins: `published` uses it for a target's rows,
and `unpublished` for staged ones. `source_files` says which file has such a line.
"""
