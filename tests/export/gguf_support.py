"""Tiny models with each kind of real tokenizer, and the real llama.cpp to run their GGUF files."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from urllib.request import Request, urlopen

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from benchmarks.random_models import CHAT_TEMPLATE, save_tiny

TEXTS = [
    "I don't know (yet); it's $5 + 3 = 8.",
    "They'RE here: 1234567 apples, 3.14159 and 1,000,000!!",
    "def parseHTTPHeader(x):\n    if x:\n        return x[1:]  # the end\n\n\n\tpass\r\n",
    "Ünïcödé, naïve café — “quotes”… Привет! 日本語のテキスト 🙂👍🏽",
    "a  b   c \n d\t\te  ",
    "see https://example.org/a/b?c=d&e=f, or mail me@example.org/\n/",
]
_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDING, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _ENDING + "|" + _WORD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
PATTERNS = {
    "llama-bpe": _LLAMA3,
    "dbrx": _LLAMA3,
    "qwen2": _ENDING + "|" + _WORD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,
    "tekken": rf"{_WORD}{_UPPER}*{_LOWER}+|{_WORD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{_SPACES}",
    "gpt-4o": rf"{_WORD}{_UPPER}*{_LOWER}+{_ENDING}?|{_WORD}{_UPPER}+{_LOWER}*{_ENDING}?|\p{{N}}{{1,3}}"
    + rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{_SPACES}",
}
BYTE_LEVEL = [*PATTERNS, "gpt-2", "smollm"]
SIZE = 832


@cache
def _trained(is_byte_level):
    """Merges that cross every boundary between words, so that a wrong split gives other tokens."""
    core = Tokenizer(models.BPE())
    if is_byte_level:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        core.normalizer = normalizers.Replace(" ", "▁")
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_byte_level else [*map(chr, range(33, 127)), "\n"]
    texts = TEXTS if is_byte_level else [text for text in TEXTS if text.isascii()]
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, max_token_length=5, show_progress=False)
    core.train_from_iterator(texts, trainer)
    model = json.loads(core.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(pair) for pair in model["merges"]]


def make_tokenizer(kind):
    """A small tokenizer with the rules, the BOS token and the spacing of the real one that `kind` names."""
    is_byte_level = kind in BYTE_LEVEL
    tokens, merges = _trained(is_byte_level)
    if not is_byte_level:  # SentencePiece has a merge for every way to split a token.
        known = set(tokens)
        merges = [(t[:n], t[n:]) for t in map("".join, merges) for n in range(1, len(t)) if {t[:n], t[n:]} <= known]
        tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *tokens]
    specials = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocab = {token: number for number, token in enumerate([*specials, *tokens])}
    options = {"byte_fallback": not is_byte_level, "ignore_merges": kind in ("llama-bpe", "tekken")}
    core = Tokenizer(models.BPE(vocab, merges, **options))
    if kind in PATTERNS:
        steps = [pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated")]
        core.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])
    elif is_byte_level:
        steps = [pre_tokenizers.Digits(individual_digits=True)] if kind == "smollm" else []
        core.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False)])
    elif kind in ("mistral", "zephyr"):
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("▁")] if kind == "phi3" else []
        core.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    spaces = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    core.decoder = decoders.ByteLevel() if is_byte_level else spaces
    stripped = ("</s>", "<|im_start|>", "<|im_end|>", "<think>") if kind == "phi3" else ()
    core.add_special_tokens([AddedToken(token, rstrip=token in stripped, normalized=False) for token in specials])
    core.add_tokens([AddedToken("<think>", rstrip=bool(stripped), normalized=False)])
    template = CHAT_TEMPLATE
    if kind in ("llama-bpe", "tekken", "gemma", "mistral"):
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        template = "{{ bos_token }}" + template
    if kind == "zephyr":
        template = "Chat\n" + template
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **named)


_FULL = {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
_GEMMA3 = {"num_hidden_layers": 6, "layer_types": 5 * ["sliding_attention"] + ["full_attention"]}
_GEMMA3["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 100.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_SCALED = {"rope_theta": 500.0, "original_max_position_embeddings": 64}
_LLAMA3_ROPE = _SCALED | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1.0, 1.5, 2.5], "long_factor": [3.0, 9.0, 20.0], "original_max_position_embeddings": 256}
MODELS = {
    "llama": ("llama", "smollm", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", "llama-bpe", {"rope_parameters": _LLAMA3_ROPE, "head_dim": 16, "tie_word_embeddings": False}),
    "mistral": ("mistral", "mistral", {"sliding_window": None}),
    "zephyr": ("mistral", "zephyr", {"sliding_window": None}),
    "nemo": ("mistral", "tekken", {"sliding_window": 256, "head_dim": 16}),
    "qwen2": ("qwen2", "qwen2", _FULL),
    "qwen3": ("qwen3", "qwen2", _FULL),
    "yarn": ("qwen3", "qwen2", _FULL | {"rope_parameters": _SCALED | {"rope_type": "yarn", "factor": 8.0}}),
    "qwen3_moe": ("qwen3_moe", "qwen2", {"use_sliding_window": False, "sliding_window": None, "norm_topk_prob": True}),
    "gemma2": ("gemma2", "gemma", {}),
    "gemma3": ("gemma3_text", "gemma", _GEMMA3),
    "gemma3_short": ("gemma3_text", "gpt-2", {}),
    "phi3": ("phi3", "phi3", {"sliding_window": None}),
    "longrope": (
        "phi3",
        "gpt-4o",
        {"sliding_window": None, "rope_parameters": _LONGROPE, "original_max_position_embeddings": 256},
    ),
    "granite": ("granite", "dbrx", {"residual_multiplier": 0.6}),
    "smollm3": ("smollm3", "llama-bpe", _FULL | {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]}),
}
"""Each family with a tokenizer of its kind, and with the settings that are easiest to get wrong."""


def save_model(name, folder="base", **changes):
    family, kind, settings = MODELS[name]
    settings = {"vocab_size": SIZE, "max_position_embeddings": 512} | settings | changes
    save_tiny(Path(folder), family, **settings)
    tokenizer = make_tokenizer(kind)
    tokenizer.save_pretrained(folder)
    # Both servers hold back bytes that are not text, so only tokens that are letters or digits may win.
    texts = [tokenizer.decode([token]) for token in range(SIZE)]
    factors = torch.tensor([1.0 if text.isascii() and text.isalnum() else 0.1 for text in texts])
    weights = load_file(path := Path(folder, "model.safetensors"))
    head = next(key for end in ("lm_head.weight", "embed_tokens.weight") for key in weights if key.endswith(end))
    save_file(weights | {head: weights[head] * factors[:, None]}, path, {"format": "pt"})
    return folder


def gguf_file(folder="out"):
    (path,) = Path(folder).glob("*.gguf")
    return path


def read_gguf(path):
    """Return a file's metadata, and its tensors as llama.cpp decodes them."""
    reader = gguf.GGUFReader(path)
    tensors = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
    return {name: field.contents() for name, field in reader.fields.items()}, tensors


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"{' and '.join(missing)} must be installed")


@contextmanager
def llama_server(path, *options):
    """Yield a function that posts to the real llama-server on loopback. Its KV cache is in float32."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = ["llama-server", "--offline", "--model", path, "--host", "127.0.0.1", "--port", str(port), "-t", "1"]
    command += ["-c", "256", "-np", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", *options]

    def post(route, **body):
        request = Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        with urlopen(request, timeout=120) as response:
            return json.load(response)

    log = Path("llama-server.log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    post("tokenize", content="a")
                    break
                time.sleep(0.05)
            assert server.poll() is None, log.read_text(errors="replace")[-3000:]
            yield post
        finally:
            server.kill()


@torch.no_grad()
def greedy(model, ids, count):
    """Return transformers' greedy tokens and their log-probabilities."""
    ids, logprobs = list(ids), []
    for _ in range(count):
        best = model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(-1)
        ids.append(best.indices.item())
        logprobs.append(best.values.item())
    return ids[-count:], logprobs
