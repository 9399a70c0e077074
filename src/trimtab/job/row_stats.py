"""Row statistics for a plan, without importing torch where that can be avoided."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trimtab.core.errors import InputError
from trimtab.core.records import NO_LIMIT
from trimtab.job.disk_cache import disk_cached
from trimtab.job.inputs import can_split
from trimtab.job.job import RowStats
from trimtab.models.files import ModelFiles
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.schema import Recipe

BYTES_PER_TOKEN = 3
"""A cautious average, for estimates that are made without a tokenizer."""
_CHAT_TEMPLATE_TOKENS = 40


def row_stats_to_plan(recipe: Recipe, files: ModelFiles, scans: Sequence[RowScan]) -> RowStats:
    """Count the rows' tokens, or estimate them from bytes if the model comes without a tokenizer."""
    return _count_with_cache(recipe, files, scans) if files.has_tokenizer else _estimate(recipe, files, scans)


def _count_with_cache(recipe: Recipe, files: ModelFiles, scans: Sequence[RowScan]) -> RowStats:
    def count() -> RowStats:
        from trimtab.job.tokenize import measure_rows, tokenize_rows

        _, tokenizer, dataset = tokenize_rows(recipe, files, scans)
        return measure_rows(recipe, dataset, tokenizer, can_split=can_split(recipe.data, scans))

    template = recipe.chat.template
    paths = [*files.tokenizer_folder.iterdir(), files.root.folder / "config.json"]
    paths += [Path(template)] if template and os.path.isfile(template) else []  # noqa: PTH113 (it may be Jinja)
    stamps = sorted((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file())
    settings = recipe.data.model_dump(exclude={"train", "eval", "map"}), recipe.chat, recipe.algorithm.spec.rows
    share = recipe.data.eval if isinstance(recipe.data.eval, float) else None
    own = [[(source.columns, bool(source.reward)) for source in part] for part in recipe.data.sources.values()]
    scored = recipe.scores_answers, bool(recipe.reward), recipe.eval.limit
    names = [[source.name for source in sources] for sources in recipe.data.sources.values()]
    mixture = recipe.data.is_mixture, recipe.data.weights, names, own
    rows = [(scan.index.fingerprint, scan.index.source_ends, scan.index.dropped) for scan in scans]
    return disk_cached([stamps, settings, share, scored, mixture, rows], RowStats, count)


def _estimate(recipe: Recipe, files: ModelFiles, scans: Sequence[RowScan]) -> RowStats:
    data, system_bytes = recipe.data, len((recipe.chat.system or "").encode())
    train, held_out = [*(len(scan.index) for scan in scans), 0][:2]
    if isinstance(data.eval, float):
        held_out = max(1, round(train * data.eval))
        train = max(1, train - held_out)
    images, image_tokens = max(scan.max_images for scan in scans), _estimate_image_tokens(recipe, files)
    if images and not image_tokens:
        problem = f"the rows have images, and {files.name} cannot take images in trimtab."
        raise InputError(problem, key="model", remedy="Choose a vision model.")

    def tokens(size: int, limit: int | None, images: int) -> int:
        text_tokens = math.ceil((size + system_bytes) / BYTES_PER_TOKEN) + _CHAT_TEMPLATE_TOKENS
        return min(text_tokens + images * image_tokens, limit or NO_LIMIT)

    sizes = [size for scan in scans for size in scan.byte_sizes]
    prompts = [size and tokens(size, data.max_prompt_tokens or data.max_tokens, images) for size, _ in sizes]
    rests = [tokens(rest, data.max_tokens, 0 if size else images) for size, rest in sizes]
    completions = [] if recipe.algorithm.uses_rollouts else rests
    stats = RowStats(prompts, train, held_out, completions, can_split=can_split(data, scans), estimated=True)
    stats = replace(stats, dropped=dict(sum((scan.index.dropped for scan in scans), Counter[str]())))
    if recipe.scores_answers:  # The scan does not tell a row's prompt from its answer, so either may be all of it.
        rows = [prompt + rest for prompt, rest in zip(prompts, rests, strict=True)]
        stats = replace(stats, scored_prompts=rows, longest_answer=max(rests))
    return replace(stats, max_images=images, image_tokens=images and image_tokens, largest_image_tokens=image_tokens)


def _estimate_image_tokens(recipe: Recipe, files: ModelFiles) -> int:
    """Return the most tokens that one image can take, or 0 if the model takes no images."""
    config, max_pixels = files.read_config(), recipe.chat.max_pixels

    def estimate() -> int:
        from trimtab.models.dummy_images import estimate_image_tokens
        from trimtab.models.spec import read_model_spec

        spec = read_model_spec(files, recipe.trust_remote_code)
        return estimate_image_tokens(spec.config, max_pixels) if spec.takes_images else 0

    return disk_cached(["image", config, max_pixels], int, estimate) if "vision_config" in config else 0
