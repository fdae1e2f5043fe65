"""Splits text into word stems, and knows clinical abbreviations (from lexicon.txt), specimens and drug strengths.

The index, concept names and labels are all split here, so that their words compare equal.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import cache, lru_cache
from itertools import groupby, permutations, product
from pathlib import Path
from typing import NamedTuple

from tantivy import Filter, TextAnalyzer, TextAnalyzerBuilder, Tokenizer

# Letters and digits are separate words, so "CD4" equals "CD 4" and "5mg" equals "5 MG". The stemmer drops a final 's.
WORD = re.compile(r"[^\W\d_]+(?:['\u2019][sS]\b)?|[0-9]+(?:\.[0-9]+)?|[%#]")
_NEGATION = re.compile(
    r"\bwith(?: or |/)without\b|\b(?:without|w/o|excluding|except|no|not)\b([^,;()]*?)(?= with |[,;()]|$)"
    r"|\bnon[- ](\w+)",
    re.IGNORECASE,
)


def analyzer() -> TextAnalyzer:
    builder = TextAnalyzerBuilder(Tokenizer.regex(WORD.pattern))
    return builder.filter(Filter.lowercase()).filter(Filter.ascii_fold()).filter(Filter.stemmer("english")).build()


_ANALYZER = analyzer()


@lru_cache(maxsize=200_000)
def stem(word: str) -> str:
    return "".join(_ANALYZER.analyze(word)) or word


def stems(text: str) -> tuple[str, ...]:
    return tuple(map(stem, WORD.findall(text)))


def negated_words(text: str) -> frozenset[str]:
    """Returns the words that the text negates, as in "without coma" and "non-Hodgkin"."""
    return frozenset(word for match in _NEGATION.finditer(text) for word in stems(match[1] or match[2] or ""))


Phrase = tuple[str, ...]

_SURE, _RELATED = 0.93, 0.65
# Without a domain, "mg" is as likely a unit as magnesium.
_OUT_OF_DOMAIN = 0.85

STOP_WORDS = frozenset(stems("of the and or in on to for by with from at as an per is due"))
FILLER = frozenset(
    stems(
        "other unspecified specified nos nec elsewhere classified misc miscellaneous general only alone site level"
        " value result test measured measurement finding disorder disease syndrome condition procedure system structure"
        " clinical organism substance species spp sp genus probable possible suspected presumptive date reason"
        " encounter initial subsequent total count care"
    )
)
SALTS = frozenset(
    stems(
        "hcl hydrochloride hydrobromide sulfate sodium potassium calcium citrate tartrate bitartrate succinate maleate"
        " mesylate besylate fumarate acetate phosphate bromide lactate gluconate disodium monohydrate"
    )
)
DOSE_FORMS = frozenset(
    stems(
        "oral tablet tab capsule cap solution soln suspension susp injection injectable inj iv intravenous topical"
        " vial amp ampule ampoule bag bottle syringe prefilled premix liquid powder product infusion cream ointment"
    )
)

_ROOTS = dict(
    pair.split(":")
    for pair in """
    nephr:kidney hepat:liver cardi:heart pneumon:lung gastr:stomach enter:intestine col:colon cyst:bladder
    cholecyst:gallbladder splen:spleen hyster:uterus oophor:ovary mast:breast thorac:chest lapar:abdomen crani:skull
    encephal:brain neur:nerve my:muscle arthr:joint oste:bone dermat:skin angi:vessel phleb:vein trache:trachea
    laryng:larynx esophag:esophagus pancreat:pancreas append:appendix prostat:prostate thyroid:thyroid pleur:pleura
    adrenal:adrenal bronch:bronchus retin:retina coagul:coagulation thromb:thrombus embol:embolus lob:lobe orchi:testis
    orchid:testis sigmoid:sigmoid ile:ileum jejun:jejunum duoden:duodenum proct:rectum ureter:ureter urethr:urethra
    pyel:kidney salping:fallopian lamin:spine disc:disc myel:spinal mening:meninges pericardi:pericardium valv:valve
    endarter:artery arter:artery aneurysm:aneurysm tonsill:tonsil pharyng:pharynx gloss:tongue rhin:nose ot:ear
    thym:thymus parathyroid:parathyroid lymphaden:lymph fasci:fascia stern:sternum
    mediastin:mediastinum cholangi:biliary
    """.split()  # noqa: SIM905
)
_ENDINGS = {
    "ectomy": "excision",
    "otomy": "incision",
    "ostomy": "opening",
    "oplasty": "repair",
    "oscopy": "endoscopy",
    "itis": "inflammation",
    "opathy": "disorder",
    "algia": "pain",
    "omegaly": "enlargement",
}
_COMPOUND = re.compile(f"(?:hemi|pan|re)?({'|'.join(_ROOTS)})({'|'.join(_ENDINGS)})")
_BRITISH = (
    (r"(?<=\w)ae|^ae|oe(?=[a-z]{2})", "e"),
    (r"(?<=\w{3})our", "or"),
    ("sulph", "sulf"),
    (r"(?<=[tb])re$", "er"),
)


def word_forms(word: str) -> Iterator[tuple[Phrase, float]]:
    """Yields readings made by rule: the American spelling, Greek roots in English, and "anti-X" as LOINC's "X Ab"."""
    american = word
    for pattern, replacement in _BRITISH:
        american = re.sub(pattern, replacement, american)
    if american != word:
        yield (stem(american),), 1.0
        yield from phrases(None).get((stem(american),), {}).items()
    if compound := _COMPOUND.fullmatch(american):
        yield (stem(_ROOTS[compound[1]]), stem(_ENDINGS[compound[2]])), 0.8
        yield (stem(_ROOTS[compound[1]]),), 0.6
    if american.startswith("anti") and len(american) > 9:
        yield (stem(american[4:]), "ab"), _SURE


@cache
def phrases(domain: str | None) -> Mapping[Phrase, Mapping[Phrase, float]]:
    """Maps each phrase of the lexicon to its possible meanings in a domain, each with a confidence."""
    known: dict[Phrase, dict[Phrase, float]] = defaultdict(dict)
    for written, sign, meant, trust in _links(domain):
        confidence = trust * (_RELATED if sign == "~" else _SURE)
        known[written][stems(meant)] = max(known[written].get(stems(meant), 0), confidence)
    return dict(known)


@cache
def in_full(domain: str | None) -> Mapping[Phrase, str]:
    """Maps each abbreviation to its likeliest expansion: the first meaning in the last entry that lists it."""
    full: dict[Phrase, str] = {}
    for written, links in groupby(_links(domain), key=lambda link: link[0]):
        _, sign, meant, trust = next(links)
        if sign == ">" and trust == 1:
            full[written] = meant.strip()
    return full


def _links(domain: str | None) -> Iterator[tuple[Phrase, str, str, float]]:
    """Yields the lexicon's pairs as (phrase, sign, meaning, confidence that the pair applies in this domain)."""
    trust = 1.0
    for line in Path(__file__).with_name("lexicon.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            domains = line.strip("[]").lower().split()
            trust = 1.0 if "any" in domains or domain in domains else 0 if domain else _OUT_OF_DOMAIN
        elif line and trust and not line.startswith("# "):
            for entry in line.split(";"):
                left, sign, right = re.split("([=>~])", entry, maxsplit=1)
                pairs = permutations(entry.split("="), 2) if sign == "=" else product(left.split(","), right.split(","))
                yield from ((stems(written), sign, meant, trust) for written, meant in pairs)


class Specimen(NamedTuple):
    name: str
    pattern: str
    search_words: str
    """The words to search the index for, to find tests on this specimen."""
    is_fluid: bool = False
    """Whether LOINC's unspecific "Body fluid" may stand in for it."""


SPECIMENS = (
    Specimen("bone marrow", r"(?:bone )?marrow", "marrow"),
    Specimen("urine", r"urine(?: sediment)?|urinalysis", "urine"),
    Specimen("spinal fluid", r"csf|(?:cerebro ?|cerebral )?spinal fluid|liquor", "spinal", True),
    Specimen("pleural fluid", r"pleural(?: fluid)?", "pleural", True),
    Specimen("peritoneal fluid", r"ascites|ascitic(?: fluid)?|peritoneal(?: fluid)?", "peritoneal", True),
    Specimen("pericardial fluid", r"pericardial fluid", "pericardial", True),
    Specimen("joint fluid", r"joint fluid|synovial(?: fluid)?", "synovial", True),
    Specimen("amniotic fluid", r"amniotic(?: fluid)?", "amniotic", True),
    Specimen("dialysis fluid", r"dialysate|dialysis fluid", "dialysis", True),
    Specimen("body fluid", r"(?:other )?body fluid|other fluid", "fluid"),
    Specimen("stool", r"stool|fa?eces|fa?ecal", "stool"),
    Specimen("sputum", r"sputum", "sputum"),
    Specimen("saliva", r"saliva|oral fluid", "saliva"),
    Specimen(
        "blood",
        r"(?<!red )(?<!white )(?<!occult )(?:whole )?blood(?! (?:pressure|cell|flow|loss|group|type))"
        r"|serum|(?:platelet poor )?plasma(?! cell)",
        "blood serum plasma",
    ),
)
BLOOD = SPECIMENS[-1]
_ANY = re.compile("|".join(rf"\b({specimen.pattern})\b" for specimen in SPECIMENS), re.IGNORECASE)


def find_specimens(text: str) -> list[tuple[Specimen, int, int]]:
    """Returns each specimen that the text names, with its start and end positions."""
    return [(SPECIMENS[(match.lastindex or 1) - 1], *match.span()) for match in _ANY.finditer(text)]


def specimen_agreement(in_label: frozenset[Specimen], in_name: frozenset[Specimen]) -> float:
    """Scores a test's specimens against a label's, from 0 to 1. A label that names none usually means blood."""
    if not in_label:
        return 1.0 if not in_name or BLOOD in in_name else 0.85
    if in_label & in_name:
        return 1.0
    if not in_name:
        return 0.82
    general = any(specimen.name == "body fluid" for specimen in in_name) and any(s.is_fluid for s in in_label)
    return 0.83 if general else 0.5


_UNITS = {
    **dict.fromkeys(("g", "gm", "gram", "grams"), (Decimal(1000), "mg")),
    **dict.fromkeys(("mcg", "ug", "microgram", "micrograms"), (Decimal("0.001"), "mg")),
    **dict.fromkeys(("units", "unit", "unt", "iu", "u"), (Decimal(1), "unt")),
    **{unit: (Decimal(1), unit) for unit in ("mg", "meq", "mmol")},
}
_NUMBER = r"[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]{1,9}(?:[.,][0-9]{1,6})?|\.[0-9]{1,6}"
_STRENGTH = re.compile(
    rf"(?<![\w.,])({_NUMBER}) ?(?:(%)|({'|'.join(_UNITS)})\b(?: ?(?:/|per|in) ?({_NUMBER})? ?(ml|l)\b)?)", re.IGNORECASE
)


def find_strengths(text: str) -> Iterator[tuple[int, int, dict[Phrase, float]]]:
    """Yields each strength's start and end, and its spellings in RxNorm's units (milligrams, per one millilitre)."""
    for match in _STRENGTH.finditer(text):
        amount, percent, unit, volume, volume_unit = match.groups()
        if percent:
            ways = {_phrase(_number(amount) * 10, unit): 1.0 for unit in ("mg ml", "mg g")}
            ways[_phrase(_number(amount) / 100, "mg mg")] = 1.0
        else:
            factor, unit = _UNITS[unit.casefold()]
            whole = _number(amount) * factor
            millilitres = _number(volume or "1") * (1000 if (volume_unit or "").lower() == "l" else 1)
            ways = {_phrase(whole, unit): 0.7 if volume_unit else 1.0}
            if volume_unit and millilitres:
                ways[_phrase(whole / millilitres, f"{unit} ml")] = 1.0
        yield *match.span(), ways


def _number(text: str) -> Decimal:
    """A comma marks thousands in 5,000 and decimals in 0,5 and 0,125."""
    return Decimal(text.replace(",", "" if re.fullmatch(r"[1-9][0-9]*(,[0-9]{3})+", text) else "."))


def _phrase(amount: Decimal, unit: str) -> Phrase:
    # RxNorm rounds a recurring decimal to three significant figures.
    exact = amount.normalize()
    return stems(f"{exact if len(exact.as_tuple().digits) < 8 else Decimal(f'{exact:.3g}'):f} {unit}")
