"""What an output already holds, for a caller that adds batches to it."""

from pathlib import Path
from typing import Any, NamedTuple

from suture.carrot.settings import PERSON_IDS
from suture.conversion.folder import BATCHES, LEDGER_FILE, LISTS, earlier_ledger
from suture.conversion.options import MapOptions
from suture.conversion.run import cdm_of
from suture.conversion.takeover import take_over
from suture.files.inputs import open_table
from suture.files.publish import Publisher
from suture.schema import ReadOptions, Source


class Holdings(NamedTuple):
    batches: Any
    """What the last run was given as `MapOptions.batches`."""
    person_ids: Source | None
    notes: list[str]


def holdings(output: Path, options: MapOptions) -> Holdings:
    """Unless it is a dry run, a killed run's publishing is first finished, and a folder of Carrot's taken over."""
    notes = []
    if output.is_dir() and not options.dry_run:
        with Publisher.open(output) as publisher:
            notes = take_over(publisher, cdm_of(options), options)
    if options.database:
        from suture.conversion.database import held_in

        return Holdings(*held_in(options.database, options.spark), notes)
    ledger = earlier_ledger(output / LEDGER_FILE)
    file = next((output / name for name in ledger.get("files", ()) if name.startswith("person_ids.")), None)
    reading = ReadOptions(delimiter=ledger.get("output", {}).get("separator"))
    return Holdings(ledger.get(BATCHES), file and open_table(file, reading, [c.name for c in PERSON_IDS]), notes)


def forget_earlier_lists(output: Path) -> None:
    for run in (output / "earlier").glob("*Z"):
        for name in LISTS:
            (run / name).unlink(missing_ok=True)
        if not any(run.iterdir()):
            run.rmdir()
