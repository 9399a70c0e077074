"""`trimtab generate`: answers each row of a file, and writes the rows with their answers to another."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.core.errors import InputError, explain_file_errors
from trimtab.core.progress import Progress
from trimtab.core.records import ModelInput
from trimtab.core.runtime import Interrupts, infrequent_gc
from trimtab.core.text import format_seconds, plural
from trimtab.data.errors import RowError
from trimtab.data.readers.base import Malformed
from trimtab.inference.input_rows import InputRow, InputRows, parse_source
from trimtab.inference.output_file import Answer, OutputFile, claim_output
from trimtab.inference.prompts import PromptFormat
from trimtab.inference.settings import choose_model
from trimtab.recipe.fingerprints import fingerprint
from trimtab.runs.log import HEADLINE, RunLog, redact_errors

if TYPE_CHECKING:
    from trimtab.inference.model import InferenceModel

log = logging.getLogger(__name__)


class RowProgress(Progress):
    """A progress display that counts rows. This base class shows nothing."""

    def show_rows(self, done: int, total: int, tokens: int) -> None:
        """Show that `done` of `total` rows have an answer. `tokens` have been generated since the first call."""


def run_generate(
    name: str,
    overrides: Iterable[str],
    *,
    data: str,
    out: str,
    step: str | None = None,
    limit: int | None = None,
    screen: logging.Handler,
    progress: RowProgress,
) -> None:
    """Answer the rows that have no answer yet. The checks run from the cheapest to the most expensive."""
    choice, source = choose_model(name, overrides, step, allows_start=True), parse_source(data, limit)
    with (
        RunLog(screen, choice.secrets),
        redact_errors(choice.secrets),
        Interrupts(),
        claim_output(out, str(source.path)) as path,
        explain_file_errors(resumable=True),
        progress.showing("Reading the rows"),
    ):
        rows = InputRows(source, choice)
        progress.set_activity("Loading the model")
        with infrequent_gc():
            from trimtab.inference.answers import describe_cut_off, open_for_rows

        model = open_for_rows(choice)
        prompt_format = PromptFormat(model)
        _require_a_prompt(rows, prompt_format)
        title = f"{model.label}, on {Path(rows.name).name}"
        with OutputFile(path, rows, _job_digests(model, prompt_format, rows), title) as output:
            output.resume()
            if output.was_complete:
                progress.set_activity(None)
                log.info("%s is complete already, with %s.", out, plural(rows.count, "row"), extra=HEADLINE)
                return
            for old, new in output.renamed.items():
                log.info('The input\'s column "%s" is named "%s" in the output.', old, new)
            speed = _answer_rows(model, prompt_format, rows, output, progress)
            output.finish()
        progress.set_activity(None)
        if cut_off := output.counts["length"]:
            log.warning("%s", describe_cut_off(cut_off, model))
        if failed := output.counts["error"]:
            text = '%s failed, and the column "%s" says why. For example: %s'
            log.warning(text, plural(failed, "row"), output.error_column, output.first_error)
        log.info("Wrote %s to %s%s.", plural(rows.count, "row"), out, speed, extra=HEADLINE)


def _answer_rows(
    model: "InferenceModel", prompt_format: PromptFormat, rows: InputRows, output: OutputFile, progress: RowProgress
) -> str:
    """Answer the remaining rows, and return a phrase on how long that took."""
    from trimtab.inference.answers import answer_prompts

    if done := output.counts.total():
        log.info("Resuming: %s of %s have their answer.", f"{done:,}", plural(rows.count, "row"))
    if done == rows.count:
        return ""
    tokens = 0

    def prompts() -> Iterator[tuple[int, ModelInput | Answer]]:
        for number, row in enumerate(rows):
            if not output.has_answer(number):
                if isinstance(prompt := _encode(row, prompt_format), InputError):
                    yield number, Answer(None, "error", error=row.without_folder(str(prompt)))
                else:
                    yield number, prompt

    def deliver(number: int, answer: Answer) -> None:
        nonlocal tokens
        output.add(number, answer)
        tokens += answer.tokens
        progress.show_rows(output.counts.total(), rows.count, tokens)

    with model.load() as loaded:
        params = model.sampling
        decoding = f"at temperature {params.temperature:g}" if params.temperature else "greedily"
        left = plural(rows.count - done, "row")
        log.info("%s answers %s %s (%s).", model.label, left, decoding, loaded.device_name)
        began = time.monotonic()
        progress.show_rows(done, rows.count, 0)
        answer_prompts(model, loaded, prompts(), deliver)
        seconds = time.monotonic() - began
    return f" in {format_seconds(seconds)}, at {tokens / seconds:,.0f} tokens/s" if tokens and seconds else ""


def _encode(row: InputRow, prompt_format: PromptFormat) -> ModelInput | InputError:
    if isinstance(row.value, Malformed):
        return _encode_around_bad_cells(row.value, row.table.folder, prompt_format) or row.value.error
    try:
        return prompt_format.encode_row(row.value, row.table.folder)
    except RowError as error:
        return error.at(row.where)


def _encode_around_bad_cells(row: Malformed, folder: Path | None, prompt_format: PromptFormat) -> ModelInput | None:
    """Return the prompt of a row with cells such as #N/A, if other values in them would give the same prompt."""
    if not row.bad_columns:
        return None
    try:
        prompt = prompt_format.encode_row(row.cells, folder)
        other = prompt_format.encode_row({**row.cells, **dict.fromkeys(row.bad_columns, "1")}, folder)
    except RowError:
        return None
    return prompt if prompt.ids.tolist() == other.ids.tolist() else None


def _require_a_prompt(rows: InputRows, prompt_format: PromptFormat) -> None:
    """Refuse an input in which every row would fail, as with a wrong name for the prompt's column."""
    first = None
    for row in rows:
        if not isinstance(error := _encode(row, prompt_format), InputError):
            return
        first = first or error
    assert first is not None
    raise first


def _job_digests(model: "InferenceModel", prompt_format: PromptFormat, rows: InputRows) -> dict[str, str]:
    """Return a digest of each thing that the answers depend on. `resources` is not one, so it may change on resume."""
    config = model.config
    chat = [model.tokenizer.fingerprint(), config.chat.model_dump(exclude={"template"})]
    reading = config.data.model_dump(exclude={"map"}, exclude_defaults=True)
    parts = {
        "model": [model.fingerprint(), config.tuning.dtype],
        "rows": rows.fingerprint,
        "prompt format": [chat, reading, prompt_format.map_fingerprint()],
        "sampling settings": [asdict(model.sampling), config.run.seed if model.sampling.temperature else None],
    }
    return {name: fingerprint(part) for name, part in parts.items()}
