"""Lists the codes of a draft that no vocabulary has, for the pipeline's mapping project."""

from collections import Counter

from suture.drafting.columns import SourceColumn
from suture.drafting.events import Events
from suture.drafting.evidence import Evidence
from suture.mappings.model import SiteCode, origin_of
from suture.steps.standardise.declaration import DOMAINS
from suture.vocabulary.suggestions import STRONG_SCORE, suggest_concepts

_MOST_CODES = 5_000
"""Of one column. `suture concepts add` gets the rarer ones after a run."""
_LABELS_TRIED = 30


def local_codes(evidence: Evidence, events: Events, vocabulary: str) -> list[SiteCode]:
    table, coding = events.table, events.coding
    domain = None if events.default_table == "observation" else DOMAINS[events.default_table].id
    if not coding:
        rows = evidence.row(
            f"SELECT {', '.join(_count(evidence, each.column) for each in events.measures)} FROM {table.whole}"
        )
        return [
            SiteCode(
                vocabulary, measure.code, measure.code, domain, {origin_of(table.name, measure.column.name): count}
            )
            for measure, count in zip(events.measures, rows, strict=True)
        ]
    if not coding.has_local_codes:
        return []
    code, label = f"e.{coding.column.cell}", coding.label
    conditions = [f"{code} IS NOT NULL"]
    if coding.standard:
        conditions.append(f"{'e' if coding.standard.table is table else 'd'}.{coding.standard.cell} IS NULL")
    elif coding.system:
        own = [value for value, known in coding.systems.items() if not known]
        conditions.append(f"e.{coding.system.cell} IN ({evidence.texts(own)})")
    elif coding.vocabularies:
        known = f"""
            SELECT replace(concept_code, '.', '') FROM {evidence.engine.table("vocab", "concept")}
            WHERE vocabulary_id IN ({evidence.texts(coding.vocabularies)}) AND concept_code IS NOT NULL"""
        conditions.append(f"replace({code}, '.', '') NOT IN ({known})")
    if coding.column.missing_words:
        conditions.append(
            f"lower({code}) NOT IN ({evidence.texts([w for w in coding.column.missing_words if w != 'na'] or [''])})"
        )
    text = f"mode({'e' if label.table is table else 'd'}.{label.cell})" if label else code
    counted = evidence.fetch(f"""
        SELECT {code}, {text}, count(DISTINCT e.line)
        FROM {coding.dictionary.joined_to(table.whole) if coding.dictionary else f"{table.whole} e"}
        WHERE {" AND ".join(conditions)} GROUP BY 1 ORDER BY 3 DESC, 1 LIMIT {_MOST_CODES}""")
    origin = origin_of(table.name, coding.column.name)
    return [SiteCode(vocabulary, value, words or "", domain, {origin: rows}) for value, words, rows in counted]


def _count(evidence: Evidence, column: SourceColumn) -> str:
    return f"count_if(lower({column.cell}) NOT IN ({evidence.texts(['', *column.missing_words])}))"


def table_of_labels(vocab: str, labels: list[str]) -> str | None:
    """Returns the CDM table of the concepts that these labels are like, if many are like some and those agree."""
    tried = labels[:_LABELS_TRIED]
    best = [
        each.matches[0] for each in suggest_concepts([("", label) for label in tried], vocab, top=1) if each.matches
    ]
    domains = Counter(match.concept.domain_id for match in best if match.score >= STRONG_SCORE)
    for table, domain in DOMAINS.items():
        if table != "observation" and domains[domain.id] >= max(2, 0.3 * len(tried), 0.6 * domains.total()):
            return table
    return None
