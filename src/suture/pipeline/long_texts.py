"""Finds the plans that mostly move long texts, such as clinical notes.

An engine would keep several copies of the texts in memory, and is hardly slower if it spills them to disk.
"""

from suture.core.plan import Call, Change, Follow, LeftOut, Plan, Scan, Stage, Write

_LONG_TEXT = 1_000
_TIMES_THE_REST = 3


def scans_of_long_texts(plan: Plan) -> list[Scan]:
    """Returns all the plan's scans if most of what they read is long texts. A user's query may need any memory."""
    if any(isinstance(operation, Follow | Call) for operation in plan):
        return []
    scans = [operation.scan for operation in plan if isinstance(operation, Stage) and operation.scan]
    long_sizes, other_sizes = list[int](), list[int]()
    for scan in scans:
        (long_sizes if _has_long_texts(scan) else other_sizes).append(scan.source.size)
    # A table of a database has no known size.
    return scans if not other_sizes or sum(long_sizes) > _TIMES_THE_REST * sum(other_sizes) else []


def _has_long_texts(scan: Scan) -> bool:
    rows = scan.source.sample
    longest = (max((len(row[n]) for n in scan.columns if n < len(row)), default=0) for row in rows)
    return sum(longest) > _LONG_TEXT * len(rows)


def can_spill(change: Change) -> bool:
    """Whether a change needs little memory. Rows that are updated stay in memory until they are committed."""
    return isinstance(change, LeftOut) or (isinstance(change, Write) and change.style != "upsert")
