"""SSSOM's TSV form. What the standard has no column for goes into `other`, as key=value."""

import io
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, time
from itertools import count
from pathlib import Path
from typing import Any, cast, get_args
from urllib.parse import quote, unquote

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from suture import limits
from suture.concepts.formats.shared import Cells, gather, keeping, own_cells, settled, thread
from suture.concepts.model import (
    PENDING,
    Code,
    Comment,
    ConceptMapping,
    Equivalence,
    Key,
    Relationship,
    Review,
    Rule,
    Status,
)
from suture.errors import InputError, Problem
from suture.files.text import read_text
from suture.schema import bare
from suture.vocabulary.model import LAST_ID
from suture.vocabulary.rows import Naming, Row, Rows, delimited

COLUMNS = (
    *("subject_id", "subject_label", "predicate_id", "predicate_modifier", "object_id", "object_label"),
    *("mapping_justification", "author_label", "reviewer_label", "mapping_date", "confidence", "other", "comment"),
)
Metadata = dict[str, Any]

_OURS, _RELATION = "urn:x-suture:vocabulary:", "OMOP_relationship"
_PREFIXES = {"OHDSI": "https://athena.ohdsi.org/search-terms/terms/", _RELATION: "urn:x-suture:relationship:"}
_BUILT_IN = ("owl", "rdf", "rdfs", "semapv", "skos", "sssom", "xsd", "linkml")
_NOTHING, _MANUAL, _UNSPECIFIED = "sssom:NoTermFound", "semapv:ManualMappingCuration", "semapv:UnspecifiedMatching"
_PREDICATES: Mapping[Equivalence | None, str] = {
    "equal": "skos:exactMatch",
    "equivalent": "skos:closeMatch",
    "wider": "skos:broadMatch",
    "narrower": "skos:narrowMatch",
    "inexact": "skos:relatedMatch",
}
_EQUIVALENCES = {predicate.lower(): name for name, predicate in _PREDICATES.items()}
_RELATIONSHIPS: Mapping[str, Relationship] = {
    f"{_RELATION}:{name.replace(' ', '_')}".lower(): name for name in get_args(Relationship)
}
_OBJECT = re.compile(r"(?:OHDSI|OMOP(?:\.concept)?|ATHENA):([0-9]{1,10})", re.IGNORECASE)
_PREFIX = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
# Cells that say what the mapping is are written from the mapping. The others are kept as they were read.
_MODELLED = {bare(name) for name in COLUMNS} - {"predicateid", "mappingjustification", "other", "authorlabel"}


def commented_lines(file: Path) -> list[str]:
    """Those above the table."""
    if file.suffix.lower() in (".xlsx", ".xlsm", ".gz", ".parquet") or not file.is_file():
        return []
    head = re.match(r"(?:#.*\n)*", re.sub(r"\r\n?", "\n", read_text(file)))
    return head[0].split("\n")[:-1] if head else []


def read_metadata(lines: Sequence[str], name: str) -> Metadata:
    yaml = YAML(typ="base", pure=True)
    yaml.max_depth = limits.RULES_NESTING
    try:
        # A spreadsheet pads each line with separators.
        loaded = yaml.load("\n".join(line[1:].rstrip("\t") for line in lines))
    except YAMLError as error:
        line = (mark := getattr(error, "problem_mark", None)) and mark.line + 1
        raise InputError(Problem("its metadata is not valid YAML", name, line, advice="Mend it.")) from None
    return _plain(loaded, count(), name) if isinstance(loaded, dict) else {}


def _plain(value: Any, seen: "count[int]", name: str) -> Any:
    """Aliases can make a few lines stand for billions of values."""
    if next(seen) > limits.PIPELINE_NODES:
        raise InputError(Problem(f"its metadata is past the limit of {limits.PIPELINE_NODES:,} values", name))
    if isinstance(value, dict):
        return {str(key): _plain(each, seen, name) for key, each in value.items()}
    return [_plain(each, seen, name) for each in value] if isinstance(value, list) else value


def _curies(metadata: Metadata) -> dict[str, str]:
    declared = metadata.get("curie_map")
    return {prefix: str(address) for prefix, address in declared.items()} if isinstance(declared, dict) else {}


def read(rows: Rows, metadata: Metadata, vocabulary: str | None) -> list[Code]:
    rows.require("subject_id", "predicate_id", "object_id")
    kept = ["author_label", *(name.lower() for name in rows.columns if bare(name) not in _MODELLED)]
    codes: dict[Key, Code] = {}
    curies, naming = _curies(metadata), Naming(vocabulary)
    for row in rows:
        key, mapping = _subject(row, curies, naming), _mapping(row)
        cells = {name: row.text(name) for name in kept}
        # Linkr breaks the standard in these, and they are not passed on.
        cells = {n: c for n, c in cells.items() if c != _NOTHING and (":" in c or not n.endswith(("_source", "_id")))}
        mapping = keeping(mapping, "sssom", cells, _cells(mapping, "any"))
        gather(codes, Code(*key, row.text("subject_label"), mappings=(mapping,)), row, "object_id")
    return list(codes.values())


def _subject(row: Row, curies: Mapping[str, str], naming: Naming) -> Key:
    prefix, colon, code = row.needed("subject_id").partition(":")
    if not (prefix and colon and code):
        raise row.refusal("subject_id", "it is not written as vocabulary:code")
    if curies.get(prefix, "").startswith(_OURS):
        prefix, code = unquote(curies[prefix].removeprefix(_OURS).removesuffix(":")), unquote(code)
    return Key(naming(row, "subject_id", own=prefix), code)


def _mapping(row: Row) -> ConceptMapping:
    predicate, concept_id = row.needed("predicate_id").lower(), 0
    if _NOTHING.lower() not in (predicate, row.text("object_id").lower()):
        if not (found := _OBJECT.fullmatch(row.needed("object_id"))) or int(found[1]) > LAST_ID:
            raise row.refusal("object_id", "it is not an OMOP concept", "Write it as OHDSI:<concept id>.")
        concept_id = int(found[1])
    other = dict(pair.partition("=")[::2] for pair in row.text("other").split("|"))
    equivalence = _EQUIVALENCES.get(predicate)
    if "equivalence" in other:
        equivalence = next((name for name in get_args(Equivalence) if name == other["equivalence"]), None)
    status = _status(row, predicate, concept_id, other.get("status"))
    day = row.day("mapping_date")
    at = datetime.combine(day, time(), UTC) if day else None
    author = row.text("author_label") or row.text("author_id")
    return ConceptMapping(
        concept_id,
        status,
        _RELATIONSHIPS.get(predicate, "Maps to"),
        row.text("object_label") if concept_id else "",
        equivalence=equivalence,
        score=row.number("confidence", 1),
        author=author,
        created=at,
        decided=at,
        comments=(Comment(row.text("comment"), author, at),) * bool(row.text("comment")),
        reviews=tuple(Review(name, status) for name in row.text("reviewer_label").split("|") if name),
    )


def _status(row: Row, predicate: str, concept_id: int, stated: str | None) -> Status:
    """Only a person's match counts as approved: not a machine's, nor a relation such as rdfs:seeAlso."""
    if row.choice("predicate_modifier", {"NOT": True, "NONE": False}, "NONE"):
        return "invalid" if stated == "invalid" else "rejected"
    if stated in get_args(Status):
        return cast(Status, stated)
    if row.text("mapping_justification").lower() != _MANUAL.lower():
        return "unchecked"
    is_match = predicate in (*_EQUIVALENCES, *_RELATIONSHIPS, "owl:equivalentclass")
    return "ignored" if not concept_id else "approved" if is_match else "unchecked"


def _cells(mapping: ConceptMapping, rule: Rule) -> Cells:
    status, is_main = settled(mapping, rule), mapping.relationship == "Maps to"
    predicate = _PREDICATES.get(mapping.equivalence, "skos:exactMatch")
    other = [f"status={status}"] * (status in ("suggested", "flagged", "invalid"))
    if mapping.equivalence not in _PREDICATES if is_main else mapping.equivalence:
        other.append(f"equivalence={mapping.equivalence or 'unreviewed'}")
    at = mapping.decided or mapping.created
    cells = {
        # Under a match, other tools would take a value or a unit for the code's own concept.
        "predicate_id": predicate if is_main else f"{_RELATION}:{mapping.relationship.replace(' ', '_')}",
        "predicate_modifier": "Not" * (status in ("rejected", "invalid")),
        "object_id": f"OHDSI:{mapping.concept_id}" if mapping.concept_id else _NOTHING,
        "object_label": mapping.concept_name,
        "mapping_justification": _UNSPECIFIED if status in (*PENDING, "flagged") else _MANUAL,
        "author_label": mapping.author,
        "reviewer_label": "|".join(review.by for review in mapping.reviews if review.status == status),
        "mapping_date": str(at.date()) if at else "",
        "confidence": "" if mapping.score is None else str(min(mapping.score, 1.0)),
        "other": "|".join(other),
    }
    return cells | own_cells(mapping.imported, "sssom")


def _prefixes(vocabularies: Iterable[str], curies: dict[str, str]) -> dict[str, str]:
    """Each vocabulary's prefix. Those that an imported file did not declare are added to `curies`."""
    prefixes = {}
    for name in sorted(vocabularies):
        address = f"{_OURS}{quote(name, safe='')}:"
        if name in curies and name not in _PREFIXES and not curies[name].startswith(_OURS):
            prefixes[name] = name
            continue
        stem = name if _PREFIX.fullmatch(name) else "local_" + re.sub("[^A-Za-z0-9]+", "_", name)
        tried = (stem + (f"_{n}" if n > 1 else "") for n in count(1))
        prefixes[name] = next(p for p in tried if p not in _BUILT_IN and curies.setdefault(p, address) == address)
    return prefixes


def write(codes: Sequence[Code], rule: Rule, metadata: Metadata, name: str) -> str:
    curies = _curies(metadata) | _PREFIXES
    prefixes, rows = _prefixes({code.vocabulary for code in codes if code.mappings}, curies), []
    for code in sorted((code for code in codes if code.mappings), key=lambda code: code.key):
        prefix = prefixes[code.vocabulary]
        local = quote(code.code, safe="/") if curies[prefix].startswith(_OURS) else code.code
        subject = {"subject_id": f"{prefix}:{local}", "subject_label": code.label}
        for position, mapping in enumerate(code.mappings):
            said = thread([mapping], () if position else code.comments)
            rows.append(_cells(mapping, rule) | subject | {"comment": said})
    # The standard asks where nothing was found.
    rows = [{"object_source": "OHDSI:"} | row if row["object_id"] == _NOTHING else row for row in rows]
    head = {"mapping_set_id": f"urn:x-suture:mappings:{quote(name, safe='')}"}
    head["license"] = "https://w3id.org/sssom/license/unspecified"
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 1 << 20
    yaml.dump(head | metadata | {"curie_map": curies}, text)
    columns = list(dict.fromkeys([*COLUMNS, *(column for row in rows for column in row)]))
    return "".join(f"#{line}\n" for line in text.getvalue().split("\n")[:-1]) + delimited(columns, rows, "\t")


def combined(earlier: Metadata, later: Metadata) -> Metadata:
    """Earlier files' prefixes are still in use."""
    return earlier | later | {"curie_map": _curies(earlier) | _curies(later)}
