"""GGUF exports in the real llama.cpp."""

import subprocess

import gguf
import pytest
from transformers import AutoTokenizer, GenerationConfig

from benchmarks.random_models import CHAT_TEMPLATE
from tests.export.gguf_support import MODELS, TEXTS, gguf_file, greedy, llama_server, needs, read_gguf, save_model
from tests.export.saved_run_support import export, make_run

pytestmark = [pytest.mark.slow, needs("llama-server", "llama-quantize")]
CHAT = [{"role": "user", "content": TEXTS[0]}]
TUNING = {"llama3": {"method": "full"}, "qwen2": {"method": "qlora"}, "llama": {"train_modules": ["lm_head"]}}


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_tokens_and_the_greedy_answer_of_transformers(name):
    stock = make_run(save_model(name), recipe={"chat": {"system": "Be brief."}}, **TUNING.get(name, {}))
    assert export("gguf", "--quantize", "f32") == 0
    tokenizer = AutoTokenizer.from_pretrained("base")
    prompt = tokenizer.apply_chat_template(
        [{"role": "system", "content": "Be brief."}, *CHAT], add_generation_prompt=True, return_dict=False
    )
    with llama_server(gguf_file()) as post:
        for text in TEXTS:
            text += f"<think>{text}<|im_end|>\n<unk>"
            # These two put a space only at the very start, which the export says that a raw prompt must bring.
            for variant in (f"<|im_start|>{text}", f" {text}" if name in ("mistral", "zephyr") else text):
                assert post("tokenize", content=variant, add_special=True)["tokens"] == tokenizer.encode(variant)
        rendered = post("apply-template", messages=CHAT)["prompt"]
        assert post("tokenize", content=rendered, add_special=True)["tokens"] == prompt
        answer = post("completion", prompt=prompt, n_predict=12, n_probs=1)["completion_probabilities"]
    expected, logprobs = greedy(stock, prompt, 12)
    assert [token["id"] for token in answer] == expected
    assert [token["logprob"] for token in answer] == pytest.approx(logprobs, abs=5e-3)


def test_llama_cpp_still_finds_the_template_that_is_hidden_from_ollama():
    template = CHAT_TEMPLATE + "{% if not tools %}<think></think>{% endif %}"
    make_run(save_model("llama"), recipe={"chat": {"template": template}})
    assert export("ollama") == 0
    with llama_server(gguf_file()) as post:
        assert post("apply-template", messages=CHAT)["prompt"].endswith("assistant\n<think></think>")


def test_llama_cpp_stops_at_each_end_token():
    save_model("llama")
    tokenizer = AutoTokenizer.from_pretrained("base")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<done>", "<over>"]})
    tokenizer.save_pretrained("base")
    ends = tokenizer.convert_tokens_to_ids(["<done>", "<over>"])
    GenerationConfig(eos_token_id=ends).save_pretrained("base")
    make_run("base")
    assert export("gguf") == 0
    with llama_server(gguf_file()) as post:
        for token in [*ends, *tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>", "a"])]:
            answer = post("completion", prompt="b", n_predict=3, logit_bias=[[token, 100]])
            assert (answer["stop_type"], answer["content"]) in [("eos", ""), ("limit", "aaa")]


@pytest.mark.parametrize("name", ["llama3", "qwen3_moe", "phi3"])
def test_quantized_tensors_have_the_types_and_the_error_that_llama_quantize_gives(name):
    sizes = {"hidden_size": 256, "intermediate_size": 288 if name == "phi3" else 256, "num_hidden_layers": 3}
    make_run(save_model(name, **sizes, **({"moe_intermediate_size": 256} if "moe" in name else {})))
    assert export("gguf", "--quantize", "f32", out="exact.gguf") == 0
    _, exact = read_gguf("exact.gguf")
    for kind in ("q4_k_m", "q8_0"):
        assert export("gguf", "--quantize", kind, out=f"{kind}.gguf") == 0
        subprocess.run(["llama-quantize", "exact.gguf", "theirs.gguf", kind, "1"], check=True, capture_output=True)
        types = [{t.name: t.tensor_type for t in gguf.GGUFReader(f"{n}.gguf").tensors} for n in (kind, "theirs")]
        assert types[0] == types[1]
        ours, theirs = read_gguf(f"{kind}.gguf")[1], read_gguf("theirs.gguf")[1]
        for key, weight in exact.items():
            assert (ours[key] - weight).norm() <= 1.02 * (theirs[key] - weight).norm(), key
