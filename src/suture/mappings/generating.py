"""Keeps the script that loads the mappings up to date and first in the pipeline."""

import io
import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple

from ruamel.yaml.comments import CommentedMap, CommentedSeq

from suture.core import limits
from suture.core.errors import OutputError, PipelineError, Problem
from suture.core.schema import fold
from suture.mappings.fitting import misfit
from suture.mappings.local_ids import stored_ids
from suture.mappings.lookup import concept_lookup, is_bound, local_ids_in_use, vocabulary_place, with_concept_names
from suture.mappings.model import FIRST_LOCAL_ID, Code, Key, LocalId, Rule
from suture.mappings.outdated import OutdatedMapping, outdated_among
from suture.mappings.project import MappingProject
from suture.mappings.script import Form, ScriptSettings, lists_for_rules, read_script, script_body, settings_of
from suture.mappings.storage import IDS_FILE, MAPPINGS_FILE, LineFile, write_whole
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.init import round_trip_yaml
from suture.pipeline.options import SiteOptions
from suture.readers.text import read_text
from suture.steps.cdm_tables import cdm_of
from suture.steps.site_mappings import MAPPING_TABLES, MAPPINGS_SCRIPT, loads_mappings
from suture.vocabulary.model import LAST_ID

SCRIPT_FILE, STEP_NAME = MAPPINGS_SCRIPT, "concept_mappings"
State = Literal["new", "up to date", "outdated", "edited by hand"]

_CHECKSUM = re.compile(r"-- sha256: ([0-9a-f]{64})\n")
_WIDTHS = {"vocabulary": 20, "code": 50}


class GeneratedScript(NamedTuple):
    file: str
    state: State
    """The state that the script was in before this call."""
    written: bool
    codes: int
    mappings: int
    outdated: list[OutdatedMapping]
    """Approved mappings that the script will not load with this vocabulary."""
    notes: list[str]


def script_state(project: MappingProject) -> State:
    """Says whether the script matches the current mappings. It needs no vocabulary, and writes nothing."""
    if (existing := read_script(project.folder)) is None:
        return "new"
    settings = settings_of(existing)
    codes = _codes_to_load(project, settings)
    ids = _assign_ids(stored_ids(project.folder), codes, None, {})
    return _state(existing, _script(PipelineDefinition(project.folder), codes, ids, settings))


def generate_script(
    project: MappingProject,
    *,
    form: Form | None = None,
    rule: Rule | None = None,
    all_codes: bool | None = None,
    first_id: int | None = None,
    overwrite: bool = False,
    check: bool = False,
) -> GeneratedScript:
    """Writes the script and makes it the first step. Options left out keep their last values; `check` only reports."""
    pipeline = PipelineDefinition(project.folder)
    cdm_of(pipeline.project, "concepts generate")
    vocabulary_place(project.folder, project.vocab)
    taken = {} if check else _ids_in_use(pipeline, SiteOptions(vocab=project.vocab))
    with project.writing():
        existing, stored = read_script(project.folder), stored_ids(project.folder)
        last = settings_of(existing)
        settings = ScriptSettings(
            form or last.form, rule or last.rule, last.all_codes if all_codes is None else all_codes
        )
        codes = _codes_to_load(project, settings)
        ids = _assign_ids(stored, codes, first_id, taken)
        script = _script(pipeline, codes, ids, settings)
        state, notes = _state(existing, script), _notes(codes, settings)
        if state == "edited by hand" and not (overwrite or check):
            advice = "Move your changes to a script of your own, then give --overwrite."
            raise OutputError(Problem("it was edited by hand, so it is left as it is", SCRIPT_FILE, advice=advice))
        if not check:
            stored.save(LocalId(*key, n) for key, n in ids.items())
            if state != "up to date":
                write_whole(project.folder / SCRIPT_FILE, script.encode())
            notes += _make_first_step(project.folder)
    approved = [(code, mapping) for code in codes for mapping in code.approved(settings.rule)]
    with concept_lookup(project.folder, project.vocab, "concept_relationship") as vocabulary:
        outdated = outdated_among(approved, vocabulary)
    written = not check and state != "up to date"
    return GeneratedScript(SCRIPT_FILE, state, written, len(codes), len(approved), outdated, notes)


def script_state_for_run(folder: Path, *, is_export: bool = False) -> State | None:
    """Returns the script's state, or None if no step runs it. Refuses a run that would not use today's decisions."""
    if not (folder / MAPPINGS_FILE).is_file():
        return None
    pipeline = PipelineDefinition(folder)
    loading = [step for step in pipeline.file.steps if loads_mappings(step)]
    if not (loading or is_export):
        _refuse_unloaded_mappings(pipeline)
    if not any(step.enabled for step in loading):
        return None
    if (state := script_state(MappingProject(folder))) == "edited by hand":
        what = f"it was edited by hand, so it may not follow the decisions in {MAPPINGS_FILE}"
        advice = "Move your changes to a script of your own, then run `suture concepts generate --overwrite`."
        raise PipelineError(Problem(what, SCRIPT_FILE, advice=advice))
    return state


def _refuse_unloaded_mappings(pipeline: PipelineDefinition) -> None:
    """Refuses approved mappings that no step loads, if any step looks codes up and so would miss them."""
    read = {table.name for _, footprint in pipeline.steps for table in footprint.reads | footprint.scans}
    project = MappingProject(pipeline.folder)
    used: Sequence[str | None] = [None]
    if not read.intersection(MAPPING_TABLES):
        used = sorted(_columns_of_rules(pipeline).intersection(map(str.lower, project.vocabularies())))
    if approved := sum(project.coverage(vocabulary).covered_codes for vocabulary in used):
        what = f"no step loads its approved codes ({approved:,}), so their rows would get concept 0"
        advice = (
            "Run `suture concepts generate`, which adds the step. If you load them in another way, add the step "
            f"`{{name: {STEP_NAME}, sql: {SCRIPT_FILE}, enabled: false}}`."
        )
        raise PipelineError(Problem(what, MAPPINGS_FILE, advice=advice))


def _columns_of_rules(pipeline: PipelineDefinition) -> set[str]:
    """Returns the source vocabularies, in lower case, of the columns that rules look up."""
    columns = (column for step in pipeline.file.steps for column in step.coded_columns(pipeline.project))
    return {column.vocabulary.lower() for column in columns if column.is_in_rules and column.vocabulary}


def refresh_script(folder: Path, site: SiteOptions | None = None) -> list[str]:
    """Brings the script up to date before a run at `site`, or else an export, and returns notes for the user."""
    if (state := script_state_for_run(folder, is_export=site is None)) and site:
        _refuse_unchecked_misfits(MappingProject(folder, site.vocab))
    if state in (None, "up to date"):
        return []
    project, pipeline = MappingProject(folder), PipelineDefinition(folder)
    with project.writing():
        stored, settings = stored_ids(project.folder), settings_of(read_script(folder))
        codes = _codes_to_load(project, settings)
        needs_ids = any(code.key not in stored.records for code in codes)
        ids = _assign_ids(stored, codes, None, _ids_in_use(pipeline, site or SiteOptions()) if needs_ids else {})
        script, notes = _script(pipeline, codes, ids, settings), _notes(codes, settings)
        stored.save(LocalId(*key, n) for key, n in ids.items())
        write_whole(folder / SCRIPT_FILE, script.encode())
    return [f"The mappings have changed, so {SCRIPT_FILE} was written again.", *notes]


def _refuse_unchecked_misfits(project: MappingProject) -> None:
    """Checks the approved mappings that were imported with no vocabulary bound, and so have no domain."""
    with project.reading():
        decided = project.decided.records.items()
        keys = [key for key, code in decided if any(m.concept_id and not m.domain_id for m in code.mappings)]
        codes = [code for code in map(project.code, keys) if code.approved()]
    if not (codes and is_bound(project.folder, project.vocab)):
        return
    for code in with_concept_names(project.folder, project.vocab, codes):
        if why := misfit(code, project.usage().column(code), [mapping.target for mapping in code.mappings]):
            what = f"an approved mapping of '{code.code}' in {code.vocabulary} cannot be used, because {why}"
            raise PipelineError(Problem(what, MAPPINGS_FILE, advice="Map it again with `suture concepts review`."))


def is_generated(script: str) -> bool:
    """Whether a script is unchanged since it was generated, judged by the checksum on its first line."""
    checksum = _CHECKSUM.match(script := script.replace("\r\n", "\n"))
    return bool(checksum and checksum[1] == sha256(script[checksum.end() :].encode()).hexdigest())


def _state(existing: str | None, fresh: str) -> State:
    if existing is None:
        return "new"
    if not is_generated(existing):
        return "edited by hand"
    return "up to date" if existing == fresh else "outdated"


def _codes_to_load(project: MappingProject, settings: ScriptSettings) -> list[Code]:
    """Returns the codes that the script loads, sorted by key so that new row counts do not change the script."""
    codes = project.codes(limit=None, suggestions=False).codes
    wanted = (c for c in codes if settings.all_codes or c.status == "ignored" or c.approved(settings.rule))
    return sorted(wanted, key=lambda code: code.key)


def _script(pipeline: PipelineDefinition, codes: Sequence[Code], ids: dict[Key, int], settings: ScriptSettings) -> str:
    body = (
        f"-- Written by `suture concepts generate` from {MAPPINGS_FILE}. Change the mappings, not this file.\n"
        f"-- Options: --as {settings.form} --rule {settings.rule}{' --all-codes' * settings.all_codes}\n\n"
    ) + script_body(pipeline.project.sql, codes, ids, settings.form, settings.rule)
    body += lists_for_rules(codes, _columns_of_rules(pipeline), settings.rule)
    script = f"-- sha256: {sha256(body.encode()).hexdigest()}\n{body}"
    if len(script.encode()) > limits.SCRIPT_BYTES:
        what = f"it would be larger than the limit of {limits.SCRIPT_BYTES // limits.MEBIBYTE} MiB"
        advice = "Export the mappings as a source_to_concept_map, and load that with a `load:` step."
        raise OutputError(Problem(what, SCRIPT_FILE, advice=advice))
    return script


def _ids_in_use(pipeline: PipelineDefinition, site: SiteOptions) -> dict[int, Key | None]:
    """Returns the local concept ids used elsewhere, each with its code if known.

    Other SQL steps are searched for ids as text, because the script runs first and cannot see the concepts they add.
    """
    sql_files = (step.main_file for step in pipeline.file.steps if step.is_sql_script and not loads_mappings(step))
    texts = (pipeline.project.text(file) for file in sql_files if (pipeline.folder / file).is_file())
    written = {int(number) for text in texts for number in re.findall(r"\b2[01][0-9]{8}\b", text)}
    return {**local_ids_in_use(pipeline.folder, site), **dict.fromkeys(written)}


def _assign_ids(
    stored: LineFile[LocalId], codes: Sequence[Code], first: int | None, taken: Mapping[int, Key | None]
) -> dict[Key, int]:
    """Gives each code a local concept id. New ids start above the highest stored one, and skip those in `taken`."""
    ids = {key: each.concept_id for key, each in stored.records.items()}
    start = max(max(ids.values(), default=0) + 1, first or 0, FIRST_LOCAL_ID)
    # A deployed job starts each run from the ids that it was deployed with, so reuse those published since.
    published = {key: n for n, key in taken.items() if n >= start}
    free = (n for n in count(start) if n not in taken)
    ids |= {code.key: published.get(code.key) or next(free) for code in codes if code.key not in ids}
    if max(ids.values(), default=0) > LAST_ID:
        what = f"there is no id left up to {LAST_ID:,}"
        raise OutputError(Problem(what, IDS_FILE, advice="Give a lower --first-id."))
    return ids


def _notes(codes: Sequence[Code], settings: ScriptSettings) -> list[str]:
    approved = [mapping for code in codes for mapping in code.approved(settings.rule)]
    if settings.form == "source-to-concept-map" and any(m.relationship != "Maps to" for m in approved):
        what = "source_to_concept_map cannot hold the values and units that some codes are mapped to"
        raise OutputError(Problem(what, advice="Give --as both, or --as concepts."))
    disputed = sum(mapping.standing == "disputed" for mapping in approved)
    counts = {"Disputed mappings that are loaded, which --rule can leave out": disputed}
    for part, width in _WIDTHS.items():
        words = f"Codes whose {part} is longer than the CDM's {width} characters, and is kept whole"
        counts[words] = sum(len(getattr(code, part)) > width for code in codes)
    return [f"{words}: {n:,}." for words, n in counts.items() if n]


def _make_first_step(folder: Path) -> list[str]:
    steps = PipelineDefinition(folder).file.steps
    for step in steps:
        if loads_mappings(step):
            return [] if step.enabled else [f"The step '{step.name}' is disabled, so no run loads these mappings."]
    names = {fold(step.name) for step in steps}
    name = next(name for n in count(1) if (name := STEP_NAME + (f"_{n}" if n > 1 else "")) not in names)
    file = (folder / PIPELINE_FILE).resolve()
    text = _with_first_step(read_text(file), name)
    write_whole(file, text.encode())
    return [f"The step '{name}' is now the first in {PIPELINE_FILE}."]


def _with_first_step(text: str, name: str) -> str:
    """Adds the step to pipeline.yaml's text. Under a block `steps:` it inserts one line and changes no other."""
    yaml = round_trip_yaml()
    document, lines = yaml.load(text), text.split("\n")
    steps = document.get("steps")
    if steps and not steps.fa.flow_style() and re.match(r"steps:\s*(#|$)", lines[at := document.lc.key("steps")[0]]):
        indent = next(match[1] for line in lines[at + 1 :] if (match := re.match(r"( *)-", line)))
        ending = "\r" * lines[at].endswith("\r")
        lines.insert(at + 1, f"{indent}- {{name: {name}, sql: {SCRIPT_FILE}}}{ending}")
        return "\n".join(lines)
    step = CommentedMap(name=name, sql=SCRIPT_FILE)
    step.fa.set_flow_style()
    document["steps"] = steps or CommentedSeq()
    document["steps"].insert(0, step)
    yaml.dump(document, output := io.StringIO())
    return output.getvalue()
