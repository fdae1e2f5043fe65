"""Tells whether a text file stops in the middle of a row, as it may if its transfer has stalled.

The readers themselves refuse a cut gzip file, workbook, Parquet file or JSON array.
"""

import pyarrow.compute as pc

from suture.core.reasons import Reason
from suture.core.schema import Source
from suture.readers.formats import is_gzipped
from suture.readers.formats.delimited import DelimitedFile
from suture.readers.formats.json.tables import JsonTable
from suture.readers.text import opened


def lacks_last_line_end(source: Source) -> bool:
    paths = (
        source.paths if isinstance(source, JsonTable) else [source.path] if isinstance(source, DelimitedFile) else []
    )
    if not paths or is_gzipped(paths[-1].name):
        return False
    with opened(paths[-1]) as file:
        file.seek(max(paths[-1].stat().st_size - 2, 0))
        return not file.read().rstrip(b"\0").endswith((b"\n", b"\r"))


def cut_line(source: Source) -> int | None:
    """Returns the line of the table's last row, if that is only the start of a row."""
    last = (0, None)
    for batch in filter(len, source.read([0])):
        position = pc.index(batch["line"], pc.max(batch["line"])).as_py()
        last = batch["line"][position].as_py(), batch["fault"][position].as_py()
    return last[0] if last[1] in (Reason.TOO_FEW_FIELDS, Reason.NOT_A_JSON_OBJECT) else None
