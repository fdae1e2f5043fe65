"""What a laboratory test was done on. Labels and LOINC say it in different words."""

import re
from typing import NamedTuple


class Specimen(NamedTuple):
    name: str
    pattern: str
    sought: str
    """Words that find its tests in the index."""
    is_fluid: bool = False
    """Whether LOINC's unspecific "Body fluid" may stand in for it."""


SPECIMENS = (
    Specimen("bone marrow", r"(?:bone )?marrow", "marrow"),
    Specimen("urine", r"urine|urinalysis", "urine"),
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
    """Each specimen that the text names, with where it starts and ends."""
    return [(SPECIMENS[(match.lastindex or 1) - 1], *match.span()) for match in _ANY.finditer(text)]


def agreement(asked: frozenset[Specimen], offered: frozenset[Specimen]) -> float:
    """How well a test's specimen suits a label's, from 0 to 1. A label that names none most often means blood."""
    if not asked:
        return 1.0 if not offered or BLOOD in offered else 0.85
    if asked & offered:
        return 1.0
    if not offered:
        return 0.8
    general = any(specimen.name == "body fluid" for specimen in offered) and any(s.is_fluid for s in asked)
    return 0.85 if general else 0.55
