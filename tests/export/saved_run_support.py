"""Run folders whose weights have moved far, made without training, and the stock model that each should equal."""

import json
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from trimtab.cli import main
from trimtab.models.files import locate_model
from trimtab.models.lora import add_adapter, enable_full_tuning
from trimtab.models.spec import auto_model_class
from trimtab.recipe.schema import TuningConfig

IDS = torch.randint(3, 260, (1, 20), generator=torch.Generator().manual_seed(0))


def make_run(model, folder="run", steps=(2,), summary=None, size=0.05, recipe=None, **tuning):
    """Write an unfinished run with no reward and no rows, and return the stock model of its last step."""
    files = locate_model(str(Path(model).absolute()), None)
    method, dtype = tuning.pop("method", "lora"), tuning.pop("dtype", "float32")
    if method != "full" and not files.base:
        tuning = {"rank": 4, "alpha": 8} | tuning
    loader = auto_model_class(AutoConfig.from_pretrained(files.root.folder))
    stock = loader.from_pretrained(files.root.folder, dtype=getattr(torch, dtype))
    if method == "qlora":
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        stock = loader.from_pretrained(files.root.folder, quantization_config=nf4, device_map="cpu")
        for layer in stock.modules():
            layer.support_avx512bf16_for_cpu = False  # That kernel rounds to bfloat16, and takes only some shapes.
            if state := getattr(getattr(layer, "weight", None), "quant_state", None):
                _dequantize_as_one_row(layer, state)
    else:
        stock = stock.float()
    if method == "full":
        enable_full_tuning(stock, TuningConfig(method="full", **tuning))
    else:
        torch.manual_seed(0)
        if files.base:
            stock = peft.PeftModel.from_pretrained(stock, files.folder, is_trainable=True)
        else:
            stock = add_adapter(stock, TuningConfig(**tuning))
    trainable = {name: parameter.data for name, parameter in stock.named_parameters() if parameter.requires_grad}
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for tensor in trainable.values():
            tensor += size * torch.randn(tensor.shape, generator=generator)
        (checkpoint := Path(folder, "checkpoints", f"step-{step:06}")).mkdir(parents=True)
        save_file(trainable, checkpoint / "weights.safetensors")
    stored = {
        "model": files.name,
        "data": {"train": [{"path": "<python rows>"}]},
        "algorithm": {"name": "sft"},
        "tuning": {"method": method, "dtype": dtype, **tuning} | ({} if method == "full" else {"layers_version": 2}),
        "run": {"dir": str(Path(folder).absolute())},
    }
    Path(folder, "recipe.yaml").write_text(json.dumps(stored | (recipe or {})))
    facts = {"format": 1, "status": "running", "versions": {"trimtab": "0"}, "best_step": None}
    facts["fingerprints"] = {"model": files.fingerprint()}
    Path(folder, "summary.json").write_text(json.dumps(facts | (summary or {})))
    return stock.eval()


def _dequantize_as_one_row(layer, state):
    """With AVX-512, bitsandbytes dequantizes wrongly if a row is not of whole blocks, as in these tiny models."""
    from bitsandbytes.functional import dequantize_4bit

    shape, state.shape = state.shape, (1, state.shape.numel())
    weight = dequantize_4bit(layer.weight.data, state).reshape(shape)
    state.shape = shape
    layer.forward = lambda inputs: torch.nn.functional.linear(inputs, weight, layer.bias)


def logits(model):
    """Return the logits of a model, or of the one in a folder."""
    if isinstance(model, str | Path):
        is_adapter = Path(model, "adapter_config.json").exists()
        loader = peft.AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM
        model = loader.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return model(input_ids=IDS).logits


def same(one, other):
    return torch.allclose(logits(one), logits(other), atol=2e-4)


def status_of(*arguments):
    try:
        main(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code
    return 0


def export(to="hf", *options, run="run", out="out"):
    return status_of("export", run, "--to", to, "--out", out, *options)


def run_lines(text, first, folder="."):
    """The `model` that the printed code loads. The code starts at the line that has `first`."""
    code = text[text.rindex("\n", 0, text.index(first)) :].partition("```")[0]
    names = {"peft": peft, "transformers": transformers}
    exec("\n".join(line.strip() for line in code.replace('"."', repr(folder)).splitlines()), names)
    return names["model"]
