"""Tiny models under the published chat templates that come with TRL, and rows as those models get them."""

import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

from benchmarks.random_models import tiny_tokenizer
from tests.envs_support import make_tokenizer
from trimtab.preprocess.dataset import build_dataset
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.data import DataConfig

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
SPECIAL = re.compile(
    r"<\|[^<>\s'\"{}]+\|?>|<\w+\|>|<\uff5c[^<>\s]+\uff5c>|</?think>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)
# What these models' generation_config.json declares. The token that ends an ordinary answer is found by trimtab.
OTHER_ENDS = ("<|call|>", "<|eom_id|>", "<|tool_response>")


def tokenizer_with_template(name, model, folder, **chat):
    """A ChatTokenizer with this template. Its tags are special tokens, `<think>` among them."""
    source, words = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8"), tiny_tokenizer()
    words.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    words.add_tokens(sorted({*SPECIAL.findall(source), "<think>", "</think>"}), special_tokens=True)
    words.chat_template = source
    words.save_pretrained(folder)
    ends = words.convert_tokens_to_ids(["</s>", *(token for token in OTHER_ENDS if token in source)])
    config = json.loads((model / "config.json").read_text()) | {"vocab_size": len(words), "eos_token_id": ends}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(model / "model.safetensors", folder)
    return make_tokenizer(folder, **chat)


def build(tokenizer, rows, row_format="sft", context=None, **settings):
    data = DataConfig(train=rows, **settings)
    sources = {"data.train": data.train} | ({"data.eval": data.eval} if isinstance(data.eval, tuple) else {})
    return build_dataset(
        [RowScan(source, data, key, row_format) for key, source in sources.items()], data, tokenizer, context
    )


def rendered(tokenizer, row, row_format="sft", **settings):
    """The text of each of a row's sequences, and the text of the tokens in its loss."""
    item = build(tokenizer, [row], row_format, **settings).train[0]
    if row_format == "rl":
        return [tokenizer.decode(tokenizer.encode_task(item).tolist())], [""]
    whole = [tokenizer.decode(sample.ids.tolist()) for sample in item.samples]
    return whole, [tokenizer.decode(sample.ids[sample.loss_mask].tolist()) for sample in item.samples]
