"""Normalizes mathematical notation for the `math` reward: Unicode signs, number words, units and plain text."""

import re
from typing import Any
from unicodedata import normalize

FUNCTIONS = r"sqrt|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|csc|sec(?=\s*[(x\\])|log|ln|exp|pi"
GROUPED_NUMBER = r"[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)|[1-9]\d?(?:,\d\d)+,\d{3}(?!,?\d)"
"""A number with commas between thousands, or with the digit groups of Indian English."""
MAGNITUDES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
CHANGES_THE_NUMBER = r"squared|cubed|factorial|(?:fif|six|seven|eigh|nin|ten|hundred|thousand|million)ths"
"""Words that change the value of the number before them."""

_UNIT_NAMES = """
    mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre; nm; inch inches;
    ft foot feet; yd yard; mi mile; mg milligram; g gram; kg kilogram; lb pound; oz ounce; ton tonne;
    ml mL milliliter millilitre; L liter litre; gal gallon; ms; s sec second; min minute; h hr hour; day; week; month;
    yr year; mph; kph kmh; dollar USD; cent; euro EUR; deg degree; rad radian; am; pm; N newton; J joule; kJ; W watt;
    kW; kWh; V volt; K kelvin; Hz; Pa; kPa; eV; mol mole; MB; GB; ohm; A amp ampere
"""
UNITS = {
    spelling: names.split()[0]
    for names in _UNIT_NAMES.split(";")
    for name in names.split()
    for spelling in ([name, f"{name}s"] if len(name) > 1 else [name])
}
"""Maps each spelling of a common unit to its canonical one."""

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_COUNTS = {word: value for value, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())}
_COUNTS |= {word: 20 + 10 * index for index, word in enumerate(_TENS.split())}
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "eighth": 8, "tenth": 10}
_COUNT, _MAGNITUDE = "|".join(_COUNTS), "|".join(MAGNITUDES)
_NUMBER_IN_WORDS = re.compile(
    rf"\b(?P<count>(?:{_COUNT})\b(?:[ -](?:{_MAGNITUDE})\b(?: and(?= (?:{_COUNT})\b))?"
    rf"|(?<=ty|ed|nd|on)[ -](?:{_COUNT})\b)*)"
    rf"(?:[ -](?P<part>{'|'.join(_PARTS)})s?\b)?",
    re.IGNORECASE,
)

_SIGNS = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2010\u2011", "-")
    | dict.fromkeys("\u00a0\u2009\u202f\t", " ")
    | dict.fromkeys("\u200b\r`", "")
    | dict.fromkeys("\u2044\u2215÷", "/")
    | dict.fromkeys("·⋅", r"\cdot ")
    | {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # Full-width digits and punctuation.
    | {"×": r"\times ", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≈": r"\approx ", "≠": r"\neq ", "≤": r"\le "}
    | {"≥": r"\ge ", "\u222a": r"\cup ", "∈": r"\in ", "∅": r"\emptyset ", "。": ". ", "、": ", ", "…": "...", "º": "°"}
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_REWRITES: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+": lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}",
        r"[¼-¾⅐-⅞]": lambda match: r"\frac{{{}}}{{{}}}".format(*normalize("NFKC", match[0]).split("\u2044")),
        r"√ ?(\d+(?:\.\d+)?|[a-z])": r"\\sqrt{\1}",
        r"√": "sqrt",
        r"(?<=\d)(?:,\\! ?| ?\{, ?\} ?|\\,|')(?=\d{3}(?!\d))(?<!\b0\{,\})": "",
        r"(?<=\d)\{,\}(?=\d)": ".",
        r"\b0,(?=\d{3,})": "0.",
        r"(?<![\d.,])(?<!\d )[1-9]\d{0,2}(?: \d{3})+(?! ?\d)": lambda match: match[0].replace(" ", ""),
        r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])|\\!": "",
        r"(?<!\\)\\(?:[,;: ]|q?quad\b)|~": " ",
        r"(?<![\d.])(\d+) and a half\b": r"\1.5",
        r"\\varnothing": r"\\emptyset",
        r"(?<=\d) *(?:\\Omega|Ω)": " ohm",
        r"(?<=\d) *(?:\\mu|[μµ]) ?(?=\\text|[a-zA-Z])": " micro ",
        r"\\[dtc]frac": r"\\frac",
        r"\^ ?(?:\\circ|\{\\circ\})|\\degree\b": "°",
        r"\\%| ?\b(?:per ?cent|pct)\b": "%",
        r"(?<=[\dxyn)])\*\*(?=-?\d|\()": "^",
        r"\b(?:[Nn]egative|(?<!\d )[Mm]inus) (?=\d)": "-",
        r"(?<![a-zA-Z])([aApP])(?:\.[mM]\b\.?|M\b)": lambda match: f"{match[1].lower()}m",
    }.items()
]


def plain_notation(text: str) -> str:
    """Replace Unicode signs with LaTeX, and drop what only affects spacing and size."""
    text = text.translate(_SIGNS)
    if r"\begin{" not in text:  # Some datasets have escaped their backslashes twice.
        text = re.sub(r"\\\\(?=[a-zA-Z]{2})", r"\\", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def with_digits(text: str) -> str:
    """Write English number words in digits: "twenty-one" becomes 21, and "two thirds" becomes 2/3."""

    def in_digits(match: re.Match[str]) -> str:
        total = current = 0
        for word in re.findall(r"\w+", match["count"].lower()):
            if word == "hundred":
                current *= 100
            elif word in MAGNITUDES:
                total, current = total + current * MAGNITUDES[word], 0
            else:
                current += _COUNTS.get(word, 0)
        return str(total + current) + (f"/{_PARTS[match['part'].lower()]}" if match["part"] else "")

    return _NUMBER_IN_WORDS.sub(in_digits, text)


def closing_bracket(text: str, opening: int) -> int | None:
    """Return the index of the bracket that closes the one at `opening`. Kinds may differ, as in `[0, 1)`."""
    brackets = r"[{}]" if text[opening] == "{" else r"[(\[{}\])]"
    depth = 0
    for match in re.compile(brackets).finditer(text, opening):
        depth += 1 if match[0] in "([{" else -1
        if depth == 0:
            return match.start()
    return None


def as_latex(formula: str) -> str:
    """Rewrite what people type without LaTeX, such as `sqrt(2)`, `2^10` and `1e-3`, so that its parser reads it."""
    formula = re.sub(rf"(?<![\\a-zA-Z])({FUNCTIONS})(?![a-z]{{2}})", r"\\\1 ", formula)
    formula = re.sub(r"(?<![\\a-z])(?:infinity|inf|oo)\b", r"\\infty ", formula)
    formula = re.sub(r"(?<=[\d.])[eE]([-+]?\d+)\b", r"\\times 10^{\1}", formula)
    formula = re.sub(r"(?<=\d) ?[xX] ?(?=10\^)|(?<=\d) x (?=\d)", r"\\times ", formula)
    formula = re.sub(r"\^ ?(-?\d+(?:\.\d+)?)", r"^{\1}", formula)
    formula = re.sub(r"(?<=\\log) ?_(\d+)", r"_{\1}", formula)
    formula = re.sub(r"\\sqrt ?(\d+|[a-z])", r"\\sqrt{\1}", formula)
    formula = re.sub(r"\\frac ?(\d)", r"\\frac{\1}", formula)
    formula = re.sub(r"(\\frac ?\{(?:[^{}]|\{[^{}]*\})*\}) ?(\w)", r"\1{\2}", formula)
    while (match := re.search(r"(?:\\sqrt|\^) *\(", formula)) and (end := closing_bracket(formula, match.end() - 1)):
        formula = f"{formula[: match.end() - 1].rstrip()}{{{formula[match.end() : end]}}}{formula[end + 1 :]}"
    return formula.replace("<=", r"\le ").replace(">=", r"\ge ").replace("!=", r"\neq ")
