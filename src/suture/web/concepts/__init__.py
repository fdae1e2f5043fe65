"""The Concepts page, on which clinicians map a site's local codes.

`page` puts it together. `code_list` shows the rows of `table`, under the progress by status. `card` reviews one code,
with `card.js` in the browser and what it shows in `card_data`. `many` decides on or removes many codes at once, and
`history` lists the changes. `collecting` adds codes, suggests concepts and writes the script, and `exchange` imports
and exports files.
"""

from suture.web.concepts.page import ConceptsPage

__all__ = ["ConceptsPage"]
