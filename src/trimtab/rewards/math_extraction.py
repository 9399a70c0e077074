"""Extracts the answer that a solution states, from among all the other numbers and formulas in it.

Exactly one answer is extracted, without looking at the expected one. Values that are offered together stay
together, so that "3 or 4" is the answer "3, 4", which equals neither 3 nor 4.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from trimtab.rewards.math_notation import (
    CHANGES_THE_NUMBER,
    FUNCTIONS,
    GROUPED_NUMBER,
    MAGNITUDES,
    UNITS,
    closing_bracket,
    plain_notation,
    with_digits,
)

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)[ ]*(?:\{|(?<=[ ])([^\s$]+))")
_DELIMITED = re.compile(
    r"\$\$(.{1,2000}?)\$\$|\\\[(.{1,2000}?)\\\]|\\\((.{1,2000}?)\\\)|(?<!\\)\$((?:\\\$|[^$\n]){1,500}?)(?<!\\)\$(?!\d)",
    re.DOTALL,
)
_TEXT_COMMAND = r"\\(?:text[a-z]*|math[a-z]{2}|mbox|operatorname)[ ]*\{[^{}]*\}"
_UNIT = "|".join(sorted(UNITS, key=len, reverse=True))
_TOKEN = re.compile(
    rf"""(?P<delimited>{_DELIMITED.pattern})
    |(?P<box>{_BOX.pattern})
    |(?P<number>(?:{GROUPED_NUMBER}|\d+(?:,\d\d?(?!,?\d))?)(?:\.\d+(?:\.\.\.)?|\.(?=\\overline))?(?:[eE][-+]?\d+\b)?|(?<![\w.])\.\d+)
    |(?P<operator>[-+/^_=<>]|(?<!\*)\*(?!\*)|!=|(?<=\d):(?=\d)|(?<=\d\ ):(?=\ \d)|(?<=\d\ )x(?=\ \d)
        |\\(?:times|cdot|div|pm|approx|[lgn]eq?|cup|in)(?![a-zA-Z]))
    |(?P<text>{_TEXT_COMMAND})
    |(?P<opening>\\?\{{|[(\[])|(?P<closing>\\?\}}|[)\]])
    |(?P<command>\\[a-zA-Z]+|(?:{FUNCTIONS}|infinity)(?![a-zA-Z]))
    |(?P<word>[a-zA-Z]{{2,}}(?:\^\{{?-?\d\}}?|\d+)?)
    |(?P<symbol>[a-zA-Z%°|]|(?<=\d)!(?=\ ?[=/*)]))
    |(?P<skipped>\ +|\\?\$|[€£¥₹])
    |(?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_UNIT_AFTER = re.compile(
    rf"(?: (?:{'|'.join(MAGNITUDES)}|{CHANGES_THE_NUMBER})\b)?"
    rf"(?: ?(?:(?:square|sq\.?|cubic) )?(?:{_UNIT})(?![a-zA-Z])(?:\^\{{?-?\d\}}?)?(?:/[a-z]+(?:\^\{{?\d\}}?)?)?)?"
)
_NOT_ANSWERS = re.compile(
    r"<<[^<>\n]*>>"  # GSM8K's calculator annotations.
    r"|^ *(?:[-*•] |\d{1,2}[.)] (?=\S)|\(?[a-e][.)] (?=\S)|#+ *\d+[.)] )"  # Bullets, and items' numbers.
    r"|\b(?:step|case|method) \d+\b[:.)]?",
    re.IGNORECASE | re.MULTILINE,
)
_ABOUT = r"(?:about|approximately|roughly|around|exactly|just|simply|indeed|therefore|thus|then|actually|equal to)"
_ROUGHLY = r"\bor (?:about|approximately|roughly|around)\b"
_ANNOUNCEMENT = (
    r"(?:\b(?:answers?|correct (?:option|choice))\b(?: to (?:the|this|your) \w+)?"
    r"(?:[\s*:=\"]|\b(?:is|are|(?:would|will|should|must) be)\b)++"
    r"|####|答案[是为:]+)"
    rf"(?:[\s*:#,]|{_ABOUT}\b)*+"
)
_ANNOUNCED = re.compile(rf"{_ANNOUNCEMENT}(?:\\?[$(\[]|[€£¥₹\s])*(?:[a-z] ?= ?)?\Z", re.IGNORECASE)
_SENTENCE_END = re.compile(r"[.!?](?=[\s*]|\Z)|\n")
_DENIAL = re.compile(
    r"(?:\bnot|n't|\bnever|\bcannot|\b(?:rather|more|less|greater|fewer|other) than|\binstead of|\bat (?:least|most))"
    r"(?: (?:be|equal|to|exactly))*[\s*$\\(]*\Z",
    re.IGNORECASE,
)
_CIRCUMSTANCE = re.compile(
    r"\b(?:after|before|in|for|on|per|over|with|within|from|among|across|during|out of|all|each|every|at|when|if)"
    r"(?: (?:the|all|those|these|a|first|last|next|day|week|month|year|his|her|their|of))* [$\\(]*\Z",
    re.IGNORECASE,
)
_REASON = re.compile(r"\b(?:because|since|given that|which is (?:[a-z]+ )?(?:more|less))\b|, as\b", re.IGNORECASE)
_CONSEQUENCE = re.compile(
    r"\b(?:so|thus|therefore|hence|which (?:is|means|gives|makes)|rounds?(?: \w+)? to|leaving|total (?:is|of))\b",
    re.IGNORECASE,
)
_CALCULATION = re.compile(r"\d[^=,]*(?:=|\\approx)")
_OPENING_CLAUSE = re.compile(
    r"\W*(?:(?:so|thus|therefore),? )?(?:if|when|after|since|for|in|with|at|on|as|by|because)\b[^,]*"
)
_MAX_VALUES_PER_SENTENCE = 50
_SHORT_WORDS = {"or", "to", "is", "in", "of", "so", "if", "it", "we", "and", "by"}
_POSSIBLE_TOO = re.compile(r"[\s*$]*(?:is |seems |would be )?(?:also )?(?:possible|plausible)\b(?! [a-z])")
_HEDGES = {"or", "maybe", "perhaps", "possibly", "alternatively", "either", "might", "could", "also"}
_FILLERS = _HEDGES | {"and", "it", "s", "is", "be", "may", "the", "answer", "else", "even", "but", "probably", "text"}


@dataclass(frozen=True)
class _Mention:
    """A number or formula in a text."""

    start: int
    end: int
    formula: str
    is_boxed: bool = False


def stated_answer(solution: str) -> str:
    """Return the solution's final answer: a formula, several with commas between them, or words.

    It is the last value that is boxed, or announced by `####` or "the answer is". Without one, it is the value that
    the last sentence with a number arrives at.
    """
    text = _NOT_ANSWERS.sub("", plain_notation(solution))
    # Delimiters around a box would hide it.
    text = _DELIMITED.sub(lambda match: f" {_content(match)} " if _BOX.search(match[0]) else match[0], text)
    text = re.sub(r"\*\*[a-z-]{3,20}\*\*", lambda bold: with_digits(bold[0]), text)
    words = _announced_words(text)
    if words and (in_digits := with_digits(words[1])) != words[1]:
        text = text[: words.start(1)] + in_digits + text[words.end(1) :]
    elif not re.search(r"\d", text):
        text = with_digits(text)
    mentions = list(_mentions(text))
    marked = [index for index, mention in enumerate(mentions) if mention.is_boxed or _is_announced(text, mention)]
    if not mentions or (words and not marked and words.start(1) >= mentions[-1].end):
        return words[1] if words else text.strip()
    chosen = _last_marked(text, mentions, marked) if marked else _conclusion(text, mentions)
    if chosen is None or _DENIAL.search(_before(text, mentions[chosen])):
        return ""
    first = last = chosen
    while first > 0 and _are_offered_together(text, mentions[first - 1], mentions[first]):
        first -= 1
    while last + 1 < len(mentions) and _are_offered_together(text, mentions[last], mentions[last + 1]):
        last += 1
    is_rounded = last == first + 1 and re.search(_ROUGHLY, text[mentions[first].end : mentions[last].start])
    return (r" \approx " if is_rounded else ", ").join(mention.formula for mention in mentions[first : last + 1])


def is_prose(text: str) -> bool:
    """Whether a text has words outside LaTeX's commands."""
    bare = re.sub(rf"{_TEXT_COMMAND}|\\(?:begin|end)\{{\w+\*?\}}|\\[a-zA-Z]+|\b(?:{FUNCTIONS})\b", " ", text)
    words = re.findall(r"(?:^|[\s*])([a-z']{2,})(?=[\s,.:*]|$)", bare.lower())
    return any(word in _SHORT_WORDS or (len(word) > 2 and re.search("[aeiou]", word[1:])) for word in words)


def _content(delimited: re.Match[str]) -> str:
    return next(filter(None, delimited.groups()))


def _announced_words(text: str) -> re.Match[str] | None:
    """Find the last answer that is announced in words, as in "The answer is yes". A `####` heading does not count."""
    matches = list(re.finditer(rf"{_ANNOUNCEMENT}(?<!#)(\(?[a-z][^.\n]*)", text, re.IGNORECASE))
    return next((match for match in reversed(matches) if match[0][0] != "#" or not text[match.end() :].strip()), None)


def _mentions(text: str) -> Iterator[_Mention]:
    """Yield every box, every formula between delimiters, and every run of mathematical tokens in the prose."""
    run: list[re.Match[str]] = []
    position = depth = 0
    while token := _TOKEN.match(text, position):
        kind, position = token.lastgroup, token.end()
        if kind == "delimited" and _is_two_prices(token[0]):
            position = token.start() + 1
        elif kind != "skipped":
            if run and not _continues(run[-1], token, depth):
                if mention := _mention_from_tokens(text, run):
                    yield mention
                    position = max(position, mention.end)
                run, depth = [], 0
                if mention and mention.end > token.start():
                    continue
            if kind == "box":
                end = closing_bracket(text, position - 1) if token[0].endswith("{") else position
                if end is None:  # The completion was cut off inside the box.
                    yield _Mention(token.start(), len(text), "", is_boxed=True)
                    return
                formula = text[position:end] if token[0].endswith("{") else token[0].split()[-1].rstrip(".")
                position = end + token[0].endswith("{")
                yield _Mention(token.start(), position, _in_box(formula), is_boxed=True)
            elif kind == "delimited":
                formula = token[0][2:-2] if token[0][:2] in ("$$", r"\[", r"\(") else token[0][1:-1]
                unit = _unit_after(text, position) if re.search(r"\d\s*$", formula) else ""
                yield _Mention(token.start(), position + len(unit), formula + unit)
                position += len(unit)
            elif run or kind not in ("word", "other", "text", "closing"):
                run.append(token)
                depth += (kind == "opening") - (kind == "closing")
    if mention := _mention_from_tokens(text, run):
        yield mention


def _in_box(content: str) -> str:
    """Return the answer in a box, which may hold a whole sentence or another box."""
    content = _BOX.sub("{", content)
    unwrapped = re.sub(r"\\text\w* *\{([^{}]*)\}", r" \1 ", content)
    return stated_answer(unwrapped) if re.match(r"\s*[a-zA-Z]{2,} +[a-zA-Z]{2,} .*\d", unwrapped) else content


def _is_two_prices(delimited: str) -> bool:
    """Whether the dollar signs that seem to delimit a formula are those of "$5 and $ 6"."""
    return delimited[0] == "$" and (
        is_prose(delimited.strip("$")) or bool(re.fullmatch(r"\$ ?\d.*[-+*/=] ?\$", delimited))
    )


def _continues(last: re.Match[str], token: re.Match[str], depth: int) -> bool:
    """Whether a token belongs to the same formula as the one before it."""
    kinds = last.lastgroup, token.lastgroup
    if token.lastgroup in ("box", "delimited") or (token.lastgroup == "closing" and depth == 0):
        return False
    is_adjacent = last.end() == token.start()
    if token.lastgroup == "word":  # A product of variables, such as 2xy.
        return is_adjacent and last.lastgroup == "number" and bool(re.fullmatch(r"[a-cx-z]{2,3}(\^.*)?", token[0]))
    if token.lastgroup in ("other", "text"):
        return depth > 0 and token[0] in (",", "&", "\\")
    if token[0] == "-" and not is_adjacent and last[0] in ("a", "I"):
        return False
    is_mixed_number = kinds == ("number", "number") and re.match(r"/\d", token.string[token.end() : token.end() + 2])
    return bool(is_adjacent or depth or is_mixed_number or {"operator", "command"} & set(kinds) or token[0] in "%°")


def _mention_from_tokens(text: str, run: list[re.Match[str]]) -> _Mention | None:
    """Trim the signs that belong to the prose around a formula, and add the unit that follows it."""
    while run and (run[-1].lastgroup in ("operator", "opening") or run[-1][0] == ","):
        run = run[:-1]
    unclosed = sum((token.lastgroup == "opening") - (token.lastgroup == "closing") for token in run)
    while run and (run[0].lastgroup == "operator" or (run[0].lastgroup == "opening" and unclosed > 0)):
        if run[0][0] in ("-", r"\pm", "<", ">", "!=", r"\le", r"\ge", r"\neq") and not _is_hyphen(text, run[0]):
            break
        unclosed -= run[0].lastgroup == "opening"
        run = run[1:]
    has_value = any(token.lastgroup == "number" or re.search(r"pi|inf|frac|sqrt", token[0]) for token in run)
    if not has_value:
        return None
    start, end = run[0].start(), run[-1].end()
    end += len(_unit_after(text, end))
    return _Mention(start, end, text[start:end])


def _is_hyphen(text: str, token: re.Match[str]) -> bool:
    """Whether a minus sign is really a hyphen, as in "COVID-19", or a dash, as in "Total - 19"."""
    return token[0] == "-" and (text[token.start() - 1 : token.start()].isalpha() or text[token.end()] == " ")


def _unit_after(text: str, position: int) -> str:
    match = _UNIT_AFTER.match(text, position)
    return match[0] if match else ""


def _before(text: str, mention: _Mention) -> str:
    return text[max(0, mention.start - 80) : mention.start]


def _is_announced(text: str, mention: _Mention) -> bool:
    match = _ANNOUNCED.search(_before(text, mention))
    if not match or not match[0].startswith("####"):
        return bool(match)
    # Markdown writes headings with #### too. A heading has more words than a unit, or a colon.
    return bool(re.fullmatch(r"[^a-zA-Z:]*(?:[a-z]+\W*){0,3}", text[mention.end :].partition("\n")[0]))


def _last_marked(text: str, mentions: list[_Mention], marked: list[int]) -> int:
    """Return the index of the last marked value. Within one sentence, a box takes priority over an announcement."""
    last = marked[-1]
    boxes = [index for index in marked if mentions[index].is_boxed]
    is_same_sentence = boxes and not _SENTENCE_END.search(text, mentions[boxes[-1]].end, mentions[last].start)
    return boxes[-1] if is_same_sentence else last


def _conclusion(text: str, mentions: list[_Mention]) -> int | None:
    """Return the index of the value that the last sentence with values concludes with, skipping side remarks."""
    valued = [index for index, m in enumerate(mentions) if not re.fullmatch(r"\s*[a-zA-Z]{1,3}\s*", m.formula)]
    valued = valued or list(range(len(mentions)))
    sentence = valued[-1:]
    for index in reversed(valued[-_MAX_VALUES_PER_SENTENCE:-1]):
        if _SENTENCE_END.search(text, mentions[index].end, mentions[sentence[0]].start):
            break
        sentence.insert(0, index)
    sentence = [index for index in sentence if not _DENIAL.search(_before(text, mentions[index]))]
    if not sentence:
        return None
    start = mentions[sentence[0]].end

    def is_bold(index: int) -> bool:
        return bool(re.search(r"\*\*\\?\$?\Z", _before(text, mentions[index])))

    def is_main(index: int) -> bool:
        mention = mentions[index]
        lead = _CONSEQUENCE.split(text[start : mention.start])[-1]
        is_remark = re.fullmatch(r"\([^,=]*\)", mention.formula) or lead.count("(") > lead.count(")")
        return not (is_remark or _REASON.search(lead) or _is_restated(text, mentions[index - 1], mention))

    def is_result(index: int) -> bool:
        """Whether the value is the result of a calculation, or is concluded from one."""
        earlier = [other for other in sentence if other <= index and _follows_equals(text, mentions[other])]
        if not earlier:
            return False
        return earlier[-1] == index or bool(_CONSEQUENCE.search(text, mentions[earlier[-1]].end, mentions[index].start))

    def is_no_circumstance(index: int) -> bool:
        return "=" in mentions[index].formula or not _CIRCUMSTANCE.search(_before(text, mentions[index]))

    for prefer in (is_bold, is_main, is_result, is_no_circumstance):
        sentence = list(filter(prefer, sentence)) or sentence
    return sentence[-1]


def _follows_equals(text: str, mention: _Mention) -> bool:
    return "=" in mention.formula or _before(text, mention).rstrip(" $").endswith("=")


def _unit_of(text: str, mention: _Mention) -> str | None:
    """Return the common unit at the end of a mention, or right after it."""
    words = re.findall(r"[a-zA-Z]+", mention.formula)[-1:] + re.findall(r"[a-zA-Z]+", text[mention.end :][:24])[:1]
    return next((UNITS[word] for word in words if word in UNITS), None)


def _is_restated(text: str, first: _Mention, second: _Mention) -> bool:
    """Whether the second gives the first in another unit, as in "120 minutes, or 2 hours"."""
    units = {_unit_of(text, first), _unit_of(text, second)}
    gap = text[first.end : second.start]
    return len(units - {None}) == 2 and len(gap) < 24 and bool(re.search(r"\bor\b", gap))


def _are_offered_together(text: str, first: _Mention, second: _Mention) -> bool:
    """Whether two values in a row are parts of one answer, or alternatives to each other."""
    gap = text[first.end : second.start].lower()
    words = re.findall(r"[a-z]+|或|和", re.sub(r"\b[a-z](?:_\S+)? ?=", "", gap))
    if _POSSIBLE_TOO.match(text, second.end):
        words.append("maybe")
    others = [word for word in words if word not in _FILLERS]
    if _HEDGES.intersection(words) - {"also", "could", "might"} or "或" in words:
        is_near = len(others) <= (2 if first.is_boxed == second.is_boxed or "or" in words else 0)
        return is_near and not _is_restated(text, first, second)
    if first.is_boxed and second.is_boxed and "and" in words and len(others) <= 1 and "so" not in others:
        return True
    has_operator = re.search(r"[=+/]| \* |\\(?!text|[$()\[\]])", re.sub(r"[a-z](?:_\S+)? ?=", "", gap))
    if others not in ([], ["to"], ["和"]) or has_operator:
        return False
    if not second.is_boxed and bool(_CALCULATION.search(first.formula)) != bool(_CALCULATION.search(second.formula)):
        return False
    if first.is_boxed != second.is_boxed and not _HEDGES.intersection(words):
        return first.is_boxed and gap.strip(" $") in (",", "and") and not _starts_a_clause(text, second)
    if _SENTENCE_END.search(gap):
        are_alike = _is_announced(text, first) == _is_announced(text, second)
        is_marked = first.is_boxed or _is_announced(text, first)
        return bool(_HEDGES.intersection(words)) or (are_alike and (is_marked or _have_same_lead(text, first, second)))
    if "is" in words and not _HEDGES.intersection(words):
        return _is_announced(text, first) and _is_announced(text, second)
    lead = _SENTENCE_END.split(_before(text, first))[-1].lower()
    is_remark = second.formula.startswith("(") != first.formula.startswith("(") or "(" in gap.replace("\\(", "")
    return not (is_remark or ":" in gap or (gap.strip(" $") == "," and _OPENING_CLAUSE.fullmatch(lead)))


def _starts_a_clause(text: str, mention: _Mention) -> bool:
    return bool(re.match(r"\W* [a-z]", text[mention.end : mention.end + 8]))


def _have_same_lead(text: str, first: _Mention, second: _Mention) -> bool:
    """Whether two plain values have the same words before them in their sentences, as the lines of a list do."""
    leads = {_SENTENCE_END.split(_before(text, mention))[-1].strip() for mention in (first, second)}
    return len(leads) == 1 and "=" not in first.formula + second.formula
