"""Checks that a job's models can be loaded, trained and exported, before any weight is loaded."""

from collections.abc import Iterable
from copy import deepcopy

from trimtab.core.errors import InputError, first_line
from trimtab.core.records import NO_LIMIT
from trimtab.core.text import excerpt
from trimtab.job.job import MODEL_KEYS, Job, RunnableJob
from trimtab.job.tokenize import check_qlora_base
from trimtab.models.adapter_embeddings import frozen_embeddings
from trimtab.models.files import ModelFiles, refuse_full_tuning_of_quantized, rewrites_its_base, stored_quantization
from trimtab.models.hub_kernels import import_bitsandbytes
from trimtab.models.loading import tuned_skeleton
from trimtab.models.spec import ModelSpec, read_model_spec
from trimtab.models.stored_experts import is_mxfp4
from trimtab.models.untrained_tokens import untrained_tokens
from trimtab.preprocess.dataset import Examples
from trimtab.recipe.schema import ChatConfig
from trimtab.tokenization.chat_tokenizer import ChatTokenizer

_ROWS_INSPECTED = 32


def check_models(job: RunnableJob) -> None:
    """Raise `InputError` if the models' configurations or tokenizers rule the job out."""
    recipe, spec = job.recipe, job.spec
    _check_quantization("model", job.files, spec, job, is_trained=job.trains)
    for role, files in job.other_models.items():
        key, other_spec = MODEL_KEYS[role], read_model_spec(files, recipe.trust_remote_code)
        if role == "critic" and recipe.tuning.method == "qlora":
            check_qlora_base(key, files, other_spec)
        _check_reads_policy_tokens(key, files, other_spec, job)
        if role == "critic":
            refuse_full_tuning_of_quantized(key, files, recipe.tuning.method)
        _check_quantization(key, files, other_spec, job, is_trained=role == "critic")
        _check_context(key, files, other_spec.context_length, job)
    if recipe.uses_vllm and job.files.base and recipe.tuning.method != "full":
        tuned = tuned_skeleton(job.files, spec, recipe.tuning)
        if frozen_embeddings(job.files, tuned) or tuned.peft_config["default"].trainable_token_indices:
            problem = f"vLLM would sample without the embeddings that the adapter {job.files.name} brings."
            raise InputError(problem, key="model", remedy="Merge it into its base, or set sampling.engine to builtin.")


def _check_reads_policy_tokens(key: str, files: ModelFiles, spec: ModelSpec, job: RunnableJob) -> None:
    """A teacher or a critic reads the policy's token ids and image inputs, so they must mean the same to it."""
    other = ChatTokenizer(files, spec, ChatConfig())
    vocab, other_vocab = job.tokenizer.hf_tokenizer.get_vocab(), other.hf_tokenizer.get_vocab()
    differing = sum(other_vocab.get(token) != token_id for token, token_id in vocab.items())
    if differing or spec.text_config.vocab_size < job.spec.text_config.vocab_size:
        detail = f"{differing:,} of the model's {len(vocab):,} tokens differ"
        problem = f"{files.name} has another vocabulary ({detail if differing else 'it has fewer embeddings'})."
        raise InputError(problem, key=key, remedy="Choose one of the same family.")
    if job.dataset.image_stats.max_images and not job.tokenizer.require_vision().is_compatible_with(other.vision):
        problem = f"the rows have images, and {files.name} cannot read them in the form that the policy does."
        remedy = "Choose a vision model of the same family, with tiles and patches of the same size."
        raise InputError(problem, key=key, remedy=remedy)


def _check_context(key: str, files: ModelFiles, context: int | None, job: RunnableJob) -> None:
    """A teacher or a critic must be able to read the longest sequence that the policy can write."""
    if context is None:
        return
    fact = f"the context of {files.name} is {context:,} tokens"
    prompt, limits = max(job.row_stats.prompts), job.episode_limits
    new_tokens = max(job.recipe.sampling.max_new_tokens, job.recipe.eval.sampling.max_new_tokens or 0)
    if (longest := min(prompt + new_tokens, job.spec.context_length or NO_LIMIT)) > context:
        remedy = "Lower sampling.max_new_tokens or data.max_prompt_tokens."
        raise InputError(f"{fact}, and a sequence may have {longest:,}.", key=key, remedy=remedy)
    if limits and (longest := limits.max_episode_tokens(prompt, job.spec.context_length)) > context:
        remedy = f"Set env.max_tokens to {context} or less."
        raise InputError(f"{fact}, and an episode may have {longest:,} over all its turns.", key=key, remedy=remedy)


def why_unmergeable(job: Job) -> str | None:
    """Return a clause that says why the run's adapter cannot be merged into its base, or None if it can."""
    files = job.files
    if job.recipe.tuning.method == "full":
        return None
    if (stored := stored_quantization(files)) and not is_mxfp4(stored):
        return f"{files.root.name} is stored quantized"
    if rewrites_its_base(start := (files.adapter_config or {}).get("init_lora_weights")):
        return f"The adapter's start, {start}, rewrites its base"
    return None


def check_tokens_can_be_learned(job: RunnableJob) -> None:
    """Refuse to teach a frozen LM head a token that it has never been trained on, such as the end of a turn.

    The loss would fall, and the model would still not write the token.
    """
    recipe, files, teacher = job.recipe, job.files, job.other_models.get("teacher")
    spec, tokenizer, rows = job.spec, job.tokenizer, job.dataset.train
    if recipe.tuning.method == "full" or not (teacher or isinstance(rows, Examples)):
        return
    added = tokenizer.hf_tokenizer.added_tokens_decoder.keys() | tokenizer.end_ids
    taught = added.intersection(_learned_tokens(rows)) if isinstance(rows, Examples) else tokenizer.end_ids
    files.fetch_weights()
    try:
        untrained = untrained_tokens(files, spec, taught, added)
    except InputError:
        return  # Loading the model says what is wrong with its files.
    if untrained and teacher:
        teacher.fetch_weights()
        in_teacher = untrained_tokens(teacher, read_model_spec(teacher, recipe.trust_remote_code), untrained, added)
        untrained = [token for token in untrained if token not in in_teacher]
    if not untrained:
        return
    model = tuned_skeleton(files, spec, recipe.tuning).get_base_model()
    head = model.get_output_embeddings()
    if any(weight.requires_grad for weight in head.parameters()):
        return
    name = next(path for path, module in model.named_modules() if module is head).rpartition(".")[2]
    modules = ", ".join([*(recipe.tuning.train_modules or ()), name])
    train_head = "" if files.base else f"tuning.train_modules: [{modules}], or "
    ends = [token for token in untrained if token in tokenizer.end_ids]
    token = excerpt(tokenizer.decode((ends or untrained)[:1]), 60)
    raise InputError(
        f"{files.root.name} was never trained to write {token}, and LoRA leaves the LM head frozen, "
        f"so it could not learn {'to end its answers' if ends else 'that token'}.",
        key="model",
        remedy=f"Set {train_head}tuning.method: full, or start from an instruction-tuned model.",
    )


def _learned_tokens(examples: Examples) -> Iterable[int]:
    for number in range(0, len(examples), -(-len(examples) // _ROWS_INSPECTED)):
        for sample in examples.without_pixels(number).samples:
            yield from sample.ids[sample.loss_mask].tolist()


def _check_quantization(key: str, files: ModelFiles, spec: ModelSpec, job: Job, *, is_trained: bool) -> None:
    """Ask transformers whether it can load a model that is stored quantized, and pass gradients through it."""
    stored = getattr(spec.config, "quantization_config", None) or getattr(spec.text_config, "quantization_config", None)
    if not stored:
        return
    from transformers.quantizers import AutoHfQuantizer

    fact = f"{files.root.name} is stored quantized ({stored.get('quant_method', 'bitsandbytes')})"
    import_bitsandbytes()
    try:
        quantizer = AutoHfQuantizer.from_config(deepcopy(stored), pre_quantized=True)
        if not job.joins_cluster:  # A cluster's workers may have other devices and packages.
            quantizer.validate_environment(device_map={"": job.budget.kind}, weights_only=True)
    except Exception as error:
        problem = f"{fact}, and transformers cannot load it here: {first_line(error)[:200].rstrip('.')}."
        raise InputError(problem, key=key, remedy="Name the unquantized model.") from None
    if is_trained and not (quantizer.is_trainable or getattr(quantizer.quantization_config, "dequantize", False)):
        remedy = "Name the unquantized model, with tuning.method: qlora."
        raise InputError(f"{fact}, which passes no gradients.", key=key, remedy=remedy)
