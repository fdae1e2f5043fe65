"""Translates OHDSI SQL, the templated SQL Server dialect that SqlRender reads, into an engine's dialect.

The script is rewritten token by token, so every statement and clause stays on its line. The result is an ordinary
script, which is checked like any other. The modules, in the order in which they work:

- `markup`: `{DEFAULT ...}` and `{if} ? {then} : {else}`
- `tokens`: splits the text into tokens, fills in `@` parameters, and writes tokens out on their lines
- `statements`: `SELECT INTO`, `IF OBJECT_ID`, definitions of tables, and which `#temp` tables a statement uses
- `queries` and `ties`: `TOP`, the order of nulls and of tied rows, and the other clauses of a query
- `expressions`, `functions` and `casts`: operators, functions and types, which build on `values`
- `script`: joins these together
"""

from suture.core.sql.ohdsi.markup import defaults_in
from suture.core.sql.ohdsi.script import OhdsiScript, Translation, translate

__all__ = ["OhdsiScript", "Translation", "defaults_in", "translate"]
