"""Reads units as laboratories write them: their UCUM codes, and the kind of quantity that they measure."""

import re
from collections.abc import Iterator

from suture.vocabulary.text import tidy

# After `tidy`, a superscript is an ordinary digit, so 109/L is 10^9/L.
_POWER = re.compile(
    r"^(?:[x\u00d7*] ?)?(?:10 ?(?:\^|\*\*?|e|exp|\() ?\+?0?([0-9]{1,2})\)?|1e\+?0?([0-9]{1,2})|10(3|4|6|9|12)(?= ?/))"
)
_NAMED_POWERS = {
    3: "k|thou|thous|thousand|thousands|tsd|x?1000",
    6: "m|mil|mill|million|millions|mio",
    9: "giga|gpt|bil|billion",
    12: "tera|tpt|tril|trillion",
}
_SPELLINGS = (
    (r" per ", "/"),
    (r"\s+", ""),
    (r"mcg", "ug"),
    (r"mcl|microl\w*", "ul"),
    (r"mcmol", "umol"),
    (r"cu\.?mm|cmm|mm\^3", "mm3"),
    (r"\^2", "2"),
    (r"\bcc\b", "ml"),
    (r"\bgm\b", "g"),
    (r"\b([mu]?)(?:units?|ie)(?=/)", r"\1u"),
    (r"(?<=[/0-9])(?:hrs?|hours?)\b", "h"),
    (r"/day\b", "/d"),
    (r"^(?:secs?|seconds?)$", "s"),
    (r"^(?:\u00b0|deg)c$", "cel"),
    (r"^\u00b0f$", "degf"),
    (r"^(?:#|cells?|count)/", "/"),
    (r"(?<=[0-9])cells?/", "/"),
)
_PREFIXES = {"m": "10*-3", "u": "10*-6", "k": "10*3"}
_LITRE_POWERS = {"l": 0, "ml": 3, "ul": 6, "mm3": 6, "nl": 9, "pl": 12}
_COUNT_PER_VOLUME = re.compile(rf"(?:10\*([0-9]+))?/({'|'.join(_LITRE_POWERS)})")


def plain_unit(text: str) -> str:
    """Returns the unit in lower case, with UCUM's spelling of its parts: `x10^9 cells/L` gives `10*9/l`."""
    unit = _POWER.sub(lambda power: f"10*{power[power.lastindex or 1]}", tidy(text).lower())
    for pattern, replacement in _SPELLINGS:
        unit = re.sub(pattern, replacement, unit)
    for power, names in _NAMED_POWERS.items():
        unit = re.sub(rf"^(?:{names})(?=/(?:ul|mm3)$)" if power < 9 else rf"^(?:{names})(?=/)", f"10*{power}", unit)
    return unit


def ucum_codes(text: str) -> Iterator[tuple[str, bool]]:
    """Yields the codes that a unit may have, ignoring case and brackets. True marks another unit of the same size."""
    yield (unit := plain_unit(text)), False
    # ATHENA writes the prefix of an arbitrary unit or an equivalent as a power of ten.
    if prefixed := re.fullmatch(r"([muk])(i?u|eq)(/.*)?", unit):
        yield f"{_PREFIXES[prefixed[1]]}.{prefixed[2]}{prefixed[3] or ''}", False
    if count := _COUNT_PER_VOLUME.fullmatch(unit):
        per_litre = int(count[1] or 0) + _LITRE_POWERS[count[2]]
        for volume, power in _LITRE_POWERS.items():
            if volume != count[2] and power <= per_litre:
                yield f"10*{per_litre - power}/{volume}".removeprefix("10*0"), True


_KINDS = {
    "mass": "[kmunpf]?g",
    "moles": "[munpf]?(?:mol|eq|val)",
    "count": r"(?:10\*[0-9]+)?(?:cop|copies|cfu)?",
    "units": "[kmu]?(?:i?u|au|eu|kat)|[gm]pl",
    "volume": "(?:100)?[dmunpf]?l|mm3|um3",
    "time": "m?s|min|(?:[0-9]+)?h|d",
    "area": "[hl]pf",
    "pressure": "mmhg|kpa|torr|cmh2o|mbar",
    "percent": "%",
}
_PROPERTIES = {
    "mass/volume": "(?:entitic )?mass/volume",
    "moles/volume": "moles/volume",
    "count/volume": "#/volume",
    "units/volume": "(?:units|enzymatic activity)/volume",
    "count/area": "#/area",
    "mass/time": "mass/time",
    "moles/time": "moles/time",
    "units/time": "(?:units|enzymatic activity)/time",
    "volume/time": "volume rate.*|flow",
    "mass/mass": "mass ratio|mass/mass|mass fraction|ratio",
    "moles/moles": "molar ratio|molar fraction|ratio",
    "mass/moles": "ratio",
    "moles/mass": "ratio|moles/mass",
    "units/mass": "(?:units|enzymatic activity)/mass|ratio",
    "volume/volume": "volume fraction",
    "percent": ".*fraction|ratio",
    "pressure": ".*pressure",
    "time": "time",
    "volume": "(?:entitic )?volume",
    "mass": "(?:entitic )?mass",
}
_REMARK = re.compile(r"(/ ?[a-z]+) [a-z.]+$", re.IGNORECASE)
"""What follows a unit, as in ng/mL FEU or mg/g creatinine."""
_MOLAR = {"mm": "mmol/l", "um": "umol/l", "nm": "nmol/l", "pm": "pmol/l"}


def property_pattern(text: str) -> str | None:
    """Returns a pattern for the LOINC properties, in lower case, that are measured in this unit. None if unknown."""
    # Only letter case tells millimolar from millimetres. A capital G may be giga or gram.
    if (written := tidy(text)) == "G/L" or not written:
        return None
    unit = _MOLAR.get(written.lower()) if re.fullmatch("[munp]M", written) else None
    if logarithm := re.match(r"log ?(?:10)? ?", written, re.IGNORECASE):
        return (plain := property_pattern(written[logarithm.end() :])) and f"log (?:{plain})"
    parts = (unit or plain_unit(_REMARK.sub(r"\1", written))).split("/")[:2]
    kinds = [next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, part)), "") for part in parts]
    return _PROPERTIES.get("/".join(kinds))
