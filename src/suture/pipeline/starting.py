"""Starts a new pipeline."""

import shutil
from os import PathLike
from pathlib import Path

from ruamel.yaml import YAML

from suture.errors import PipelineError, Problem, did_you_mean
from suture.package import TEMPLATE_FOLDER, template_names
from suture.pipeline.bindings import Binding
from suture.pipeline.folder import BINDINGS_FILE, LEDGER_FOLDER, PIPELINE_FILE, PRIVATE
from suture.stores.binding import is_url, open_store

SAMPLE_FOLDER = "sample"
"""A template's invented data, which is its source unless another is given."""

_IGNORED = f"""\
# What belongs to this site, and all data, stays out of git.
{BINDINGS_FILE}
{PRIVATE}/
.*{PRIVATE}/
{LEDGER_FOLDER}/
*.duckdb
*.wal
*.sqlite
*.csv
*.tsv
*.gz
*.parquet
*.xlsx
*.sas7bdat
*.xpt
"""


def round_trip_yaml() -> YAML:
    """Reads and writes YAML with its comments and layout kept."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 120
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def init_pipeline(
    folder: str | PathLike[str],
    *,
    template: str | None = None,
    source: Binding = None,
    target: Binding = None,
    vocab: Binding = None,
) -> list[str]:
    """Writes a pipeline's first files, overwriting none. Returns notes on what was drafted."""
    folder = Path(folder)
    if template is not None and template not in template_names():
        advice = did_you_mean(template, template_names()) or f"The templates are {', '.join(template_names())}."
        raise PipelineError(Problem(f"there is no template '{template}'", advice=advice))
    model = TEMPLATE_FOLDER / (template or "blank")
    files = [p.relative_to(model) for p in sorted(model.rglob("*")) if p.is_file() and "__pycache__" not in p.parts]
    files = [file for file in files if not (source and file.parts[0] == SAMPLE_FOLDER)]
    if taken := [
        file for file in (*files, Path(BINDINGS_FILE)) if (folder / file).exists() and file.name != "README.md"
    ]:
        raise PipelineError(Problem("it is there already", str(folder / taken[0]), advice="Choose a new folder."))
    yaml = round_trip_yaml()
    document = yaml.load(model / PIPELINE_FILE)
    notes: list[str] = []
    bound = {"source": source, "target": target, "vocab": vocab}
    for role in ("source", "vocab"):
        if bound[role]:
            open_store(role, str(bound[role]))
    if template is None:
        document["name"] = folder.resolve().name or "pipeline"
    for file in (file for file in files if not (folder / file).exists()):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(model / file, folder / file)
    if template is None:
        yaml.dump(document, folder / PIPELINE_FILE)
    local = {
        role: str(place) if is_url(str(place)) else str(Path(place).absolute())
        for role, place in bound.items()
        if place
    }
    defaults = {"source": SAMPLE_FOLDER} if (folder / SAMPLE_FOLDER).is_dir() else {}
    defaults["target"] = "omop.duckdb" if "cdm" in document else "target.duckdb"
    (folder / BINDINGS_FILE).touch(0o600)
    yaml.dump(defaults | local, folder / BINDINGS_FILE)
    with (folder / ".gitignore").open("a", encoding="utf-8") as ignored:
        ignored.write(_IGNORED)
    return notes
