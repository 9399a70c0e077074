"""Tokenizes a job's rows, and measures them for the planner."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from trimtab.core.errors import InputError
from trimtab.core.records import Ids
from trimtab.data.errors import RowError
from trimtab.job.job import RowStats
from trimtab.models.files import ModelFiles
from trimtab.models.quantization import supports_qlora
from trimtab.models.spec import ModelSpec, read_model_spec
from trimtab.preprocess.dataset import ExampleDataset, Examples, PromptDataset, build_dataset
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.schema import Recipe
from trimtab.tokenization.chat_tokenizer import ChatTokenizer

_ROWS_COMPARED = 32


def tokenize_rows(
    recipe: Recipe, files: ModelFiles, scans: Sequence[RowScan]
) -> tuple[ModelSpec, ChatTokenizer, PromptDataset | ExampleDataset]:
    """Read the model's configuration and tokenizer, and fit the rows to its limits on tokens."""
    spec = read_model_spec(files, recipe.trust_remote_code)
    if recipe.tuning.method == "qlora":
        check_qlora_base("model", files, spec)
    tokenizer = ChatTokenizer(files, spec, recipe.chat)
    return spec, tokenizer, build_dataset(scans, recipe.data, tokenizer, spec.context_length)


def check_qlora_base(key: str, files: ModelFiles, spec: ModelSpec) -> None:
    """Refuse a model that is stored quantized in any format but QLoRA's own."""
    if not supports_qlora(spec.config):
        problem = f"{files.root.name} is stored quantized, and not as qlora needs (NF4, with double quantization)."
        raise InputError(problem, key=key, remedy="Name the unquantized model.")


def measure_rows(
    recipe: Recipe, dataset: PromptDataset | ExampleDataset, tokenizer: ChatTokenizer, *, can_split: bool
) -> RowStats:
    """Return the statistics of tokenized rows. The shared prefix is measured on a few rows spread over the data."""
    counts = len(dataset.train), len(dataset.held_out or ())
    compared = range(0, counts[0], -(-counts[0] // _ROWS_COMPARED))
    if isinstance(dataset, PromptDataset):
        tasks = [dataset.train[number] for number in compared]
        prompts = [tokenizer.encode_task(task) for task in tasks if task.prompt]
        shared_prefix = _shared_prefix_length(prompts, tokenizer) if len(prompts) == len(tasks) else 0
        stats = RowStats(dataset.prompt_lengths, *counts, shared_prefix=shared_prefix)
    else:
        samples = [dataset.train.without_pixels(number).samples[0] for number in compared]
        prompts = [sample.ids[: sample.loss_mask.argmax()] for sample in samples]
        shared_prefix = _shared_prefix_length(prompts, tokenizer)
        prompt_lengths, completion_lengths = map(list, zip(*dataset.lengths, strict=True))
        stats = RowStats(prompt_lengths, *counts, completion_lengths, shared_prefix, can_split)
        if recipe.scores_answers and dataset.held_out:
            scored_prompts, answers = _prompt_and_answer_lengths(dataset.held_out, recipe, tokenizer)
            stats = replace(stats, scored_prompts=scored_prompts, longest_answer=max(answers))
    stats = replace(stats, dropped=dict(sum(dataset.dropped.values(), Counter[str]())))
    if (vision := tokenizer.vision) is None:
        return stats
    images = dataset.image_stats
    return replace(
        stats,
        max_images=images.max_images,
        image_tokens=vision.count_tokens(images.costliest_size) if images.costliest_size else 0,
        largest_image_tokens=vision.count_tokens(vision.largest_size),
    )


def _prompt_and_answer_lengths(
    examples: Examples, recipe: Recipe, tokenizer: ChatTokenizer
) -> tuple[list[int], list[int]]:
    """Return the tokens of each scored row's prompt, and of its last answer or its chosen one."""
    answered = 0 if recipe.algorithm.spec.rows == RowFormat.PAIRS else -1
    prompts, answers = [], []
    if not (numbers := examples.with_tasks(recipe.eval.limit)):
        problem = "no held-out row has a prompt whose answer it could score."
        raise InputError(problem, key="reward", remedy="Hold out such rows, raise eval.limit, or remove the reward.")
    for number in numbers:
        task = examples.task(number)
        try:
            prompts.append(len(tokenizer.encode_task(task)))
        except RowError as error:
            raise error.at(f"The held-out row {task.id}") from None
        answers.append(len(examples.without_pixels(number).samples[answered].ids) - prompts[-1])
    return prompts, answers


def _shared_prefix_length(prompts: Sequence[Ids], tokenizer: ChatTokenizer) -> int:
    """The shared prefix ends at the first image, because different images have the same token ids."""
    image_token = tokenizer.vision.token_id if tokenizer.vision else None
    columns = zip(*prompts, strict=False)
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1 and tokens[0] != image_token, columns))
