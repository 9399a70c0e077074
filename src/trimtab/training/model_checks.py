"""What a run's models could not learn, hold or ship. Each is found before any weight is loaded."""

from collections.abc import Iterable
from copy import deepcopy

from trimtab.core.errors import InputError, first_line
from trimtab.core.text import excerpt
from trimtab.job.defaults import refuse_full_tuning_of_quantised, rewrites_its_base, stored_quantization
from trimtab.job.job import Problem
from trimtab.models.adapter_embeddings import frozen_embeddings
from trimtab.models.files import ModelFiles
from trimtab.models.loading import tuned_skeleton
from trimtab.models.quantizer import import_bitsandbytes
from trimtab.models.spec import Architecture, read_architecture
from trimtab.models.untrained_tokens import untrained_tokens
from trimtab.preprocess.examples import Examples
from trimtab.tokenization.chat_tokenizer import Codec
from trimtab.training.resolve import PARTNER_KEYS

_ROWS_INSPECTED = 32


def check_models(problem: Problem, architecture: Architecture) -> None:
    """Refuse what the models' configurations rule out. `architecture` is the policy's."""
    recipe = problem.recipe
    _check_quantisation("model", problem.files, architecture, problem, is_trained=True)
    for role, files in problem.others.items():
        key, theirs = PARTNER_KEYS[role], read_architecture(files, recipe.trust_remote_code)
        if role == "critic":
            refuse_full_tuning_of_quantised(key, files, recipe.tuning)
        _check_quantisation(key, files, theirs, problem, is_trained=role == "critic")
        episode = problem.acting.longest(max(problem.rows.prompts), architecture.context) if problem.acting else 0
        if theirs.context and episode > theirs.context:
            raise InputError(
                f"{key}: the context of {files.name} is {theirs.context:,} tokens, and an episode may have "
                f"{episode:,} over all its turns. Set env.max_tokens to {theirs.context} or less."
            )
    if problem.uses_vllm and problem.files.base and recipe.tuning.method != "full":
        tuned = tuned_skeleton(problem.files, architecture, recipe.tuning)
        if frozen_embeddings(problem.files, tuned) or tuned.peft_config["default"].trainable_token_indices:
            raise InputError(
                f"model: vLLM would sample without the embeddings that the adapter {problem.files.name} brings. "
                "Merge it into its base, or set sampling.engine to builtin."
            )


def why_unmergeable(problem: Problem) -> str | None:
    """Why the run's adapter will not be merged into its base, as a clause. None if it can be."""
    files = problem.files
    if problem.recipe.tuning.method == "full":
        return None
    if stored_quantization(files):
        return f"{files.root.name} is stored quantised"
    if rewrites_its_base(start := (files.adapter_config or {}).get("init_lora_weights")):
        return f"The adapter's start, {start}, rewrites its base"
    return None


def check_tokens_can_be_learned(problem: Problem, architecture: Architecture, codec: Codec, rows: object) -> None:
    """Refuse to teach a frozen LM head a token that it has never been trained on, such as the end of a turn.

    The loss would fall, and the model would still not write the token. `rows` are the run's training rows.
    """
    recipe, files, teacher = problem.recipe, problem.files, problem.others.get("teacher")
    if recipe.tuning.method == "full" or not (teacher or isinstance(rows, Examples)):
        return
    added = codec.tokenizer.added_tokens_decoder.keys() | codec.end_ids
    taught = added.intersection(_learned_tokens(rows)) if isinstance(rows, Examples) else codec.end_ids
    files.fetch_weights()
    try:
        untrained = untrained_tokens(files, architecture, taught, added)
    except InputError:
        return  # Loading the model says what is wrong with its files.
    if untrained and teacher:
        teacher.fetch_weights()
        theirs = untrained_tokens(teacher, read_architecture(teacher, recipe.trust_remote_code), untrained, added)
        untrained = [token for token in untrained if token not in theirs]
    if not untrained:
        return
    model = tuned_skeleton(files, architecture, recipe.tuning).get_base_model()
    head = model.get_output_embeddings()
    if any(weight.requires_grad for weight in head.parameters()):
        return
    name = next(path for path, module in model.named_modules() if module is head).rpartition(".")[2]
    remedy = f"Set tuning.train_modules: [{', '.join([*(recipe.tuning.train_modules or ()), name])}], or"
    ends = [token for token in untrained if token in codec.end_ids]
    token = excerpt(codec.decode((ends or untrained)[:1]), 60)
    raise InputError(
        f"model: {files.root.name} was never trained to write {token}, and LoRA leaves the LM head frozen, "
        f"so it could not learn {'to end its answers' if ends else 'that token'}. "
        f"{'Set' if files.base else remedy} tuning.method: full, or start from an instruction-tuned model."
    )


def _learned_tokens(examples: Examples) -> Iterable[int]:
    for number in range(0, len(examples), -(-len(examples) // _ROWS_INSPECTED)):
        for sample in examples.outline(number).samples:
            yield from sample.ids[sample.loss_mask].tolist()


def _check_quantisation(
    key: str, files: ModelFiles, architecture: Architecture, problem: Problem, *, is_trained: bool
) -> None:
    """Ask transformers whether it can load a model that is stored quantised, and pass gradients through it."""
    config = architecture.config
    if not (
        stored := getattr(config, "quantization_config", None)
        or getattr(architecture.text, "quantization_config", None)
    ):
        return
    from transformers.quantizers import AutoHfQuantizer

    start = f"{key}: {files.root.name} is stored quantised ({stored.get('quant_method', 'bitsandbytes')})"
    import_bitsandbytes()
    try:
        quantizer = AutoHfQuantizer.from_config(deepcopy(stored), pre_quantized=True)
        if not problem.is_joined:  # A cluster's workers may have other devices and packages.
            quantizer.validate_environment(device_map={"": problem.target.kind}, weights_only=True)
    except Exception as error:
        raise InputError(
            f"{start}, and transformers cannot load it here: {first_line(error)[:200].rstrip('.')}. "
            "Name the unquantised model."
        ) from None
    if is_trained and not (quantizer.is_trainable or getattr(quantizer.quantization_config, "dequantize", False)):
        raise InputError(f"{start}, which passes no gradients. Name the unquantised model, with tuning.method: qlora.")
