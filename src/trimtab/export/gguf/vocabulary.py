"""Translates a tokenizer to GGUF metadata, or refuses it.

A GGUF file cannot describe a tokenizer's rules. It only names one of those that are built into llama.cpp. So the name
is found by comparing what the tokenizer does with what each of those does. The result is then checked by encoding
texts as llama.cpp will, including a prompt in the run's own chat format.
"""

import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product
from typing import Any

import numpy as np
from gguf import GGUFWriter, TokenType
from tokenizers import Regex, pre_tokenizers

from trimtab.core.text import excerpt, pattern_of_any
from trimtab.export.gguf import NoGgufError
from trimtab.tokenization.chat_tokenizer import ChatTokenizer

SENTENCEPIECE = "sentencepiece"
_SPACE = "▁"
_NEVER_MERGED = -1e9

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_BLANKS}"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


@dataclass(frozen=True)
class PreTokenizer:
    """One of llama.cpp's rules for splitting text into the words that byte-level BPE then encodes."""

    patterns: tuple[str, ...]
    ignores_merges: bool = False
    """Whether a word that is in the vocabulary becomes its token, even if the merges would not lead there."""

    def build(self) -> Any:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    "smollm": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe": PreTokenizer((_LLAMA3,), ignores_merges=True),
    "dbrx": PreTokenizer((_LLAMA3,)),
    "qwen2": PreTokenizer((_LLAMA3.replace("{1,3}", ""),)),
    "tekken": PreTokenizer(
        ("|".join([*_CASED_WORDS, r"\p{N}", _SYMBOLS + r"[\r\n/]*", _BLANKS]),), ignores_merges=True
    ),
    "gpt-4o": PreTokenizer(
        ("|".join([*(f"{word}{_SUFFIX}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*", _BLANKS]),)
    ),
}
"""The rules by their value of `tokenizer.ggml.pre`."""

_KNOWN_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"}
_KNOWN_END_TOKENS |= {"<|end_of_text|>"}
"""llama.cpp stops at these by their text. A file can name only three others."""
_UNSTRIPPED_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}

_TEXTS = (
    "I don't know (yet); it's $5 + 3 = 8. WE'LL see what they've done in 2024, at 12:30pm.",
    "def camelCase(x):\n    return x**2  # 1234567.89\n\n\tprint('a/b')\r\nhttps://example.com/?q=1",
    "Grüße, señor! Привет, мир. 你好、世界。こんにちは 안녕 مرحبا नमस्ते 😀 ½",
)
_FRAGMENTS = (*" \n\r\t/.,$_-(é好я😀½٣\u0301\u00a0", "  ", "a", "the", "B", "Cd", "1", "2345", "'s", "'LL", "'")


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """A tokenizer as a GGUF file holds it. It has a token for each row of the embeddings."""

    kind: str
    """`SENTENCEPIECE`, or a key of `PRE_TOKENIZERS`."""
    tokens: list[str]
    types: list[TokenType]
    merges: list[tuple[str, str]]
    special_ids: dict[str, int]
    """The ids of the BOS, EOS, end-of-turn and other special tokens, by GGUF's names for them."""
    end_ids: list[int]
    adds_bos: bool
    adds_space: bool = False
    """Whether a space is put before the text, and after each added token."""
    template_prefix: str = ""
    """What the chat template must start with. It is a space if the tokenizer adds one only at the very start."""
    strips_like_phi3: bool = False
    """Whether added tokens swallow the white space after them, which llama.cpp does for a model named Phi-3."""
    notes: tuple[str, ...] = ()
    """Where llama.cpp's tokens can still differ from those of transformers."""

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    @cached_property
    def scores(self) -> list[float]:
        """SentencePiece merges the pair whose result scores highest, so the scores follow the order of the merges."""
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(self.merges)))}
        return [-float(ranks[token]) if token in ranks else _NEVER_MERGED for token in self.tokens]

    def write(self, writer: GGUFWriter) -> None:
        if self.kind == SENTENCEPIECE:
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
            writer.add_token_scores(self.scores)
            writer.add_add_space_prefix(self.adds_space)
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.kind)
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        for name, token in self.special_ids.items():
            writer.add_uint32(f"tokenizer.ggml.{name}_token_id", token)
        writer.add_array("tokenizer.ggml.eos_token_ids", self.end_ids)  # Ollama's own engine reads this list.
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)


def read_vocabulary(tokenizer: ChatTokenizer, size: int) -> Vocabulary:
    """Return the vocabulary for `size` embeddings, or refuse a tokenizer that llama.cpp cannot reproduce."""
    backend = getattr(tokenizer.hf_tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise NoGgufError("its tokenizer has no tokenizer.json that says what it does")
    description = json.loads(backend.to_str())
    model = description["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise NoGgufError(f"its {model['type']} tokenizer is neither byte-level BPE nor SentencePiece's BPE")
    if not model["merges"]:
        raise NoGgufError("its tokenizer has no merges, which llama.cpp needs")
    kind = SENTENCEPIECE if model["byte_fallback"] else _identify_pre_tokenizer(backend, model)
    tokens, types = _list_tokens(tokenizer, description, kind, size)
    prompts = list(_prompts(tokenizer))
    raw_start = tokenizer.hf_tokenizer.encode("a")[0]
    vocabulary = Vocabulary(
        kind=kind,
        tokens=tokens,
        types=types,
        merges=[(left, right) for left, right in model["merges"]],
        special_ids=_special_ids(tokenizer, tokens),
        end_ids=sorted(token for token in tokenizer.end_ids if token < size),
        adds_bos=raw_start == tokenizer.hf_tokenizer.bos_token_id and _starts_with_bos(tokenizer, prompts[0]),
    )
    vocabulary = _choose_spacing(vocabulary, tokenizer, prompts)
    return replace(vocabulary, notes=tuple(_remaining_differences(vocabulary, tokenizer)))


def _identify_pre_tokenizer(backend: Any, model: dict[str, Any]) -> str:
    """Return the name of the rule that splits text as this tokenizer does, on texts and on random mixtures."""
    mixture = "".join(random.Random(0).choices(_FRAGMENTS, k=4000))

    def words(pre_tokenizer: Any) -> list[str]:
        return [word for text in (*_TEXTS, mixture) for word, _ in pre_tokenizer.pre_tokenize_str(text)]

    own_words = words(backend.pre_tokenizer) if backend.pre_tokenizer else []
    matches = [name for name, rule in PRE_TOKENIZERS.items() if words(rule.build()) == own_words]
    for name in matches:
        if PRE_TOKENIZERS[name].ignores_merges == model["ignore_merges"]:
            return name
    if matches and _merges_reach_every_word(backend, model):
        return matches[0]
    raise NoGgufError(
        f"its tokenizer splits text by none of the rules that trimtab knows ({', '.join(PRE_TOKENIZERS)})"
    )


def _merges_reach_every_word(backend: Any, model: dict[str, Any]) -> bool:
    """Whether the merges turn each token's text into that token, so that `ignore_merges` makes no difference."""
    merging = type(backend.model)(model["vocab"], [tuple(pair) for pair in model["merges"]])
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    return all(len(merging.tokenize(token)) == 1 for token in model["vocab"].keys() - added)


def _list_tokens(
    tokenizer: ChatTokenizer, description: dict[str, Any], kind: str, size: int
) -> tuple[list[str], list[TokenType]]:
    """Return each token's text and type. Tokens with no embedding are dropped, and embeddings with no token padded."""
    is_sentencepiece = kind == SENTENCEPIECE
    entries = {}
    for text, token in description["model"]["vocab"].items():
        is_byte = is_sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", text)
        entries[token] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in description["added_tokens"]:
        token, text = added["id"], added["content"]
        if token in tokenizer.end_ids or (added["special"] and not tokenizer.completion_text(np.array([token]), ())):
            entries[token] = text, TokenType.CONTROL  # It is not shown in an answer, unlike a tag such as <think>.
        elif not (is_sentencepiece and _SPACE in text and token in entries):  # Merges reach Gemma's runs of spaces.
            entries[token] = text, TokenType.USER_DEFINED
    listed = [entries.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)]
    tokens = [text for text, _ in listed]
    if len(distinct := set(tokens)) < size:
        raise NoGgufError("two of its tokens have the same text")
    for byte in range(256 if is_sentencepiece else 0):
        if f"<0x{byte:02X}>" not in distinct and not (byte < 128 and chr(byte) in distinct):
            raise NoGgufError(f"its tokenizer has no token for the byte {byte:#04x}")
    return tokens, [token_type for _, token_type in listed]


def _special_ids(tokenizer: ChatTokenizer, tokens: list[str]) -> dict[str, int]:
    """Name the special tokens, so that llama.cpp stops at each token at which training did."""
    hf_tokenizer, eos = tokenizer.hf_tokenizer, tokenizer.end_of_text()
    others = sorted(token for token in tokenizer.end_ids - {eos} if token < len(tokens))
    unknown = [token for token in others if tokens[token] not in _KNOWN_END_TOKENS]
    if len(unknown) > 2:
        names = ", ".join(tokens[token] for token in (eos, *unknown))
        raise NoGgufError(f"it has the end tokens {excerpt(names, 200)}, and a GGUF file can name only three")
    # Without an end-of-turn token, Ollama would stop Gemma 3 at token 106, whatever that is.
    ids = {"eos": eos, "eot": tokenizer.end_of_turn()} | dict(zip(("eot", "eom"), unknown, strict=False))
    ids |= {"bos": hf_tokenizer.bos_token_id, "unknown": hf_tokenizer.unk_token_id}
    ids |= {"padding": hf_tokenizer.pad_token_id}
    return {name: token for name, token in ids.items() if token is not None and token < len(tokens)}


def _prompts(tokenizer: ChatTokenizer) -> Iterator[str]:
    """Yield varied prompts in the format of training."""
    for text in _TEXTS:
        if tokenizer.has_template:
            yield tokenizer.render(tokenizer.messages(text), add_generation_prompt=True)
        else:
            yield text


def _starts_with_bos(tokenizer: ChatTokenizer, prompt: str) -> bool:
    """Whether training's prompts began with BOS. llama.cpp drops a template's own BOS if it adds one itself."""
    return not tokenizer.has_template or prompt.startswith(tokenizer.hf_tokenizer.bos_token)


def _choose_spacing(vocabulary: Vocabulary, tokenizer: ChatTokenizer, prompts: list[str]) -> Vocabulary:
    """Return the vocabulary with the handling of spaces under which llama.cpp gives training's prompts their ids."""
    added = tokenizer.hf_tokenizer.added_tokens_decoder.values()
    can_strip = any(token.rstrip for token in added) and {"</s>", *_UNSTRIPPED_IN_PHI3} <= vocabulary.ids.keys()
    spacings = [(False, "")]
    if vocabulary.kind == SENTENCEPIECE:
        spacings = [(True, ""), (False, ""), (False, " ")] if tokenizer.has_template else [(True, ""), (False, "")]
    for strips, (adds_space, prefix) in product((True, False) if can_strip else (False,), spacings):
        candidate = replace(vocabulary, adds_space=adds_space, template_prefix=prefix, strips_like_phi3=strips)
        encode = _llama_cpp_encoder(candidate, tokenizer.hf_tokenizer.backend_tokenizer)
        wrong = [prompt for prompt in prompts if encode(prefix + prompt) != _own_ids(tokenizer, prompt)]
        if not wrong:
            return candidate
    raise NoGgufError(f"llama.cpp would give other tokens than its tokenizer for {excerpt(repr(wrong[0]), 200)}")


def _remaining_differences(vocabulary: Vocabulary, tokenizer: ChatTokenizer) -> Iterator[str]:
    """Say for which texts, outside the format of training, llama.cpp's tokens differ from the tokenizer's."""
    backend = tokenizer.hf_tokenizer.backend_tokenizer
    encode = _llama_cpp_encoder(vocabulary, backend)

    def differs(text: str) -> bool:
        return encode(text) != _own_ids(tokenizer, text)

    if backend.normalizer and "é" in backend.normalizer.normalize_str("e\u0301"):
        yield "llama.cpp does not normalize Unicode as this tokenizer does. Give it text in NFC, as most text is."
    if differs("a"):
        yield "The tokens are right for chat. A raw prompt needs a space in front to get those of transformers."
    elif differs(" a"):
        yield "A raw prompt that starts with a space gets one more space than in transformers."
    added = tokenizer.hf_tokenizer.added_tokens_decoder.values()
    stripping = [token.content for token in added if (token.lstrip or token.rstrip) and token.content in vocabulary.ids]
    if kept := [text for text in stripping if differs(f"{text} a {text}")]:
        yield f"llama.cpp keeps white space beside {excerpt(kept[0], 40)}, which this tokenizer drops."


def _own_ids(tokenizer: ChatTokenizer, text: str) -> list[int]:
    return list(tokenizer.hf_tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _llama_cpp_encoder(vocabulary: Vocabulary, backend: Any) -> Callable[[str], list[int]]:
    """Return a function that encodes text as llama.cpp will with this vocabulary, without adding BOS."""
    typed = zip(vocabulary.tokens, vocabulary.types, strict=True)
    added = [text for text, kind in typed if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)]
    pattern = re.compile(f"({pattern_of_any(added)})")
    rule = None if vocabulary.kind == SENTENCEPIECE else PRE_TOKENIZERS[vocabulary.kind].build()

    def encode(text: str) -> list[int]:
        ids: list[int] = []
        parts = ["", *pattern.split(text)]
        for token, plain in zip(parts[::2], parts[1::2], strict=True):
            if token:
                ids.append(vocabulary.ids[token])
                if vocabulary.strips_like_phi3 and token not in _UNSTRIPPED_IN_PHI3:
                    plain = plain.lstrip(" \t\n\r\v\f")
            if rule:
                ids += [piece.id for word, _ in rule.pre_tokenize_str(plain) for piece in backend.model.tokenize(word)]
            elif plain:
                ids += _encode_sentencepiece(vocabulary, " " + plain if vocabulary.adds_space else plain)
        return ids

    return encode


def _encode_sentencepiece(vocabulary: Vocabulary, text: str) -> Iterator[int]:
    """Merge the leftmost best-scoring pair until none is a token, and spell what is left unknown in bytes."""
    ids, pieces = vocabulary.ids, list(text.replace(" ", _SPACE))
    while True:
        pairs = enumerate(map("".join, pairwise(pieces)))
        ranked = [(-vocabulary.scores[ids[pair]], place) for place, pair in pairs if pair in ids]
        if not ranked:
            break
        _, place = min(ranked)
        pieces[place : place + 2] = [pieces[place] + pieces[place + 1]]
    for piece in pieces:
        yield from [ids[piece]] if piece in ids else (ids[f"<0x{byte:02X}>"] for byte in piece.encode())
