"""Credentials that are written out in a recipe. A record holds a `${VARIABLE}` in place of each.

The variable is named after the key, as in `${TRIMTAB_ENV_TOOLS_0_HEADERS_AUTHORIZATION}`. A stored recipe therefore
still loads, and works once that variable is set.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_PREFIX = "TRIMTAB_"
_VARIABLE = re.compile(r"\$\{(\w+)\}")

_HARMLESS_HEADERS = ("accept", "accept-encoding", "accept-language", "content-type", "user-agent")
# In a server's settings, any of these words marks a credential. In a function's arguments, `key` and `token` more
# often mean a column or a piece of text, as in `answer_key` and `eos_token`.
_PASSWORD = r"secret|passw(?:or)?d|passphrase|credentials?|authorization|cookie|api[-_]?key"
_SERVER_NAME = rf"(?:[\w-]*(?:{_PASSWORD}|token)|(?:[\w-]*[-_])?(?:key|auth|pass|pwd|pat|sig|signature|bearer))"
_ARGUMENT_NAME = (
    rf"[\w-]*(?:{_PASSWORD}|(?:api|access|auth|bearer|bot|github|hf|refresh|session)[-_]?token"
    r"|(?:access|secret|private|subscription)[-_]?key)"
)
_SCHEME = r"(?:(?:bearer|basic|token) +)?"

_WHOLE_VALUE = re.compile(rf"(?is)^\s*{_SCHEME}(\S.*?)\s*$")
_ANYWHERE = [
    re.compile(r"://[^/\s:@]*:([^/\s]+)@"),
    re.compile(r"https?://([^/\s:@]+):?@"),
    re.compile(rf"(?i)[?&;]{_SERVER_NAME}=([^&#;\s]+)"),
    re.compile(r"(?i)\bbearer +((?=[a-z]*[^a-z\s])[\w.~+/=-]{8,})"),
    re.compile(r"\b((?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-)(?=[\w-]*[A-Z0-9])[\w-]{16,})"),
]
_IN_A_SERVER = [
    re.compile(rf"(?i)(?<![\w?&-]){_SERVER_NAME}[\"']?(?:=|: *)[\"']?{_SCHEME}([^\s\"'&]+)"),
    re.compile(rf"(?i)(?:^|\s)(?=-){_SERVER_NAME} +[\"']?([^\s\"'-][^\s\"']*)"),
]
_LOOKS_RANDOM = r"((?=[\w+=-]*[0-9])(?=[\w+=-]*[A-Za-z])(?=[\w+=-]*?[A-Za-z0-9]{16})[\w+=-]{20,})"
_RANDOM_VALUE = re.compile(rf"^{_LOOKS_RANDOM}$")
_RANDOM_IN_URL = re.compile(rf"(?<!/)[/=]{_LOOKS_RANDOM}(?=[/?&#]|$)")
_LONGEST_SEARCHED = 2**13


def without_credentials(tree: Mapping[str, Any]) -> dict[str, Any]:
    """The tree of a recipe, with a variable in place of each credential."""
    return _Redaction(tree).tree


def credentials_in(tree: Mapping[str, Any]) -> dict[str, str]:
    """Each credential in the tree of a recipe, by the name of the variable that stands for it."""
    return _Redaction(tree).values


def lacks_credentials(stored: Any) -> bool:
    """Whether a stored tree, or a value in one, has a variable in place of a credential."""
    return f"${{{_PREFIX}" in str(stored)


def with_credentials(node: Any, values: Mapping[str, str]) -> Any:
    """A stored tree, with the credentials that `credentials_in` found in the user's own recipe."""
    if isinstance(node, Mapping):
        return {name: with_credentials(item, values) for name, item in node.items()}
    if isinstance(node, list):
        return [with_credentials(item, values) for item in node]
    return _VARIABLE.sub(lambda found: values.get(found[1], found[0]), node) if isinstance(node, str) else node


def differ_only_in_credentials(old: Any, new: Any) -> bool:
    """Whether two values from `without_credentials` are the same, but that one has a variable of the user's own."""
    return lacks_credentials([old, new]) and _VARIABLE.sub("", str(old)) == _VARIABLE.sub("", str(new))


class _Redaction:
    """One pass over the parts of a recipe that are given to servers and to the user's code."""

    def __init__(self, tree: Mapping[str, Any]) -> None:
        self.values: dict[str, str] = {}
        self.tree = dict(tree)
        for section in ("env", "reward"):
            if section in tree:
                self.tree[section] = self._node(tree[section], (section,))

    def _node(self, node: Any, place: tuple[str, ...], previous: Any = None) -> Any:
        if isinstance(node, Mapping):
            return {name: self._node(item, (*place, str(name))) for name, item in node.items()}
        if isinstance(node, list | tuple):
            pairs = enumerate(zip(node, [None, *node], strict=False))
            return [self._node(item, (*place, str(number)), before) for number, (item, before) in pairs]
        if isinstance(node, str):
            for pattern in _patterns(node, place, previous):
                node = pattern.sub(lambda found: self._replaced(found, place), node)
        return node

    def _replaced(self, found: re.Match[str], place: tuple[str, ...]) -> str:
        if "${" in found[1]:
            return found[0]
        name = _PREFIX + re.sub(r"[^A-Z0-9]+", "_", "_".join(place).upper())
        while name in self.values:
            name += "_2"
        self.values[name] = found[1]
        return f"{found.string[found.start() : found.start(1)]}${{{name}}}{found.string[found.end(1) : found.end()]}"


def _patterns(text: str, place: tuple[str, ...], previous: Any) -> Iterator[re.Pattern[str]]:
    """What to look for in the value at this key. Each pattern's first group is a credential."""
    of_server = place[3] if place[:2] == ("env", "tools") and len(place) > 3 else None
    if of_server in ("use", "cwd") or (of_server is None and "args" not in place):
        return
    if _holds_only_a_credential(text, place, of_server, previous):
        yield _WHOLE_VALUE
    if len(text) <= _LONGEST_SEARCHED:
        yield from _ANYWHERE
        if of_server:
            yield from _IN_A_SERVER
        if of_server == "env":
            yield _RANDOM_VALUE
        if of_server and text.startswith(("http://", "https://")):
            yield _RANDOM_IN_URL


def _holds_only_a_credential(text: str, place: tuple[str, ...], of_server: str | None, previous: Any) -> bool:
    name = place[-1].lower()[-100:]
    if of_server == "headers" or (of_server is None and place[-2] == "headers"):
        return name not in _HARMLESS_HEADERS
    if of_server == "env":
        return bool(re.fullmatch(_SERVER_NAME, name))
    if of_server == "args":
        option = previous if isinstance(previous, str) and previous.startswith("-") else ""
        return bool(re.fullmatch(_SERVER_NAME, option.lower()[-100:])) and not text.startswith("-")
    could_be_a_token = name in ("token", "key", "auth") and bool(re.fullmatch(r"(?=.*[0-9-])[\w.~+/=-]{12,}", text))
    is_a_random_key = bool(re.fullmatch(_SERVER_NAME, name) and _RANDOM_VALUE.match(text))
    return could_be_a_token or is_a_random_key or bool(re.fullmatch(_ARGUMENT_NAME, name))
