"""Scores the models of `trimtab compare` one after another on the same rows, and pairs each with the first."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from operator import itemgetter

from trimtab.commands.eval_models import Candidate
from trimtab.commands.eval_recipes import ScoringRecipes
from trimtab.commands.eval_results import ChangedRow, ComparedModel, Evaluation
from trimtab.commands.eval_run import ReadyModel, held_out_scan, ready_on_same_rows, resolve_rows, score
from trimtab.commands.trained_rows import TrainedRows
from trimtab.core.progress import Progress
from trimtab.core.records import Task
from trimtab.data.messages import as_messages, shown_text
from trimtab.data.parsed_rows import ChatRow, Document, ParsedRow
from trimtab.evaluation.changed_rows import row_changes
from trimtab.evaluation.comparison import MIN_DISTINCT_INPUTS, ScoreComparison, compare_scores
from trimtab.evaluation.format import describe_with_others
from trimtab.evaluation.samples import SampleLine
from trimtab.job.inputs import Inputs
from trimtab.preprocess.dataset import ExampleDataset
from trimtab.recipe.stored import secrets_of

log = logging.getLogger(__name__)


def compare_models(
    inputs: Inputs, recipes: ScoringRecipes, candidates: Sequence[Candidate], progress: Progress
) -> list[ComparedModel]:
    """Check every model, and then load and score one at a time."""
    rows = resolve_rows(inputs, recipes, candidates[0])
    learned = [rows.trained.of(candidate) for candidate in candidates]
    left_out = _rows_to_leave_out(candidates, learned, rows.trained)
    models = ready_on_same_rows(rows.job, held_out_scan(rows.job, left_out), recipes, candidates)
    evaluations = []
    for model, seen in zip(models, learned, strict=True):
        evaluations.append(score(model, progress, learned=seen - left_out, with_change=False))
        log.info("Scored   %s: %s", model.candidate.name, describe_with_others(evaluations[-1].score, with_rows=False))
    first = ComparedModel(name=candidates[0].name, evaluation=evaluations[0], comparison=None, has_comparable_loss=True)
    others = zip(models[1:], evaluations[1:], strict=True)
    return [first, *(_pair(models[0], evaluations[0], model, evaluation) for model, evaluation in others)]


def _rows_to_leave_out(candidates: Sequence[Candidate], learned: Sequence[set[int]], trained: TrainedRows) -> set[int]:
    """Return the rows that any model has learned, which would favor it, unless too few others would be left."""
    seen = set(chain.from_iterable(learned))
    if not seen:
        return seen
    names = " or ".join(dict.fromkeys(c.name for c, rows in zip(candidates, learned, strict=True) if rows))
    fact = f"{names} was trained on {trained.describe(seen)}"
    count = trained.count
    if count - len(seen) < MIN_DISTINCT_INPUTS:
        log.warning("%s. For a fair comparison, give new rows with data.eval=FILE.", fact)
        return set()
    log.warning("%s, so every model is scored on the other %s.", fact, f"{count - len(seen):,}")
    return seen


def _pair(first: ReadyModel, before: Evaluation, model: ReadyModel, after: Evaluation) -> ComparedModel:
    obstacle = _why_losses_differ(first, model)
    if obstacle and after.score.is_loss:
        comparison = ScoreComparison(None, caveat=f"{obstacle}. Add a reward, such as reward=exact, to compare answers")
    else:  # The records differ in the model and its chat settings, which is what is being compared.
        comparison = compare_scores(replace(before.score, record={}), replace(after.score, record={}))
    mended, broken = _changed_rows(model, before, after) if comparison.change else ([], [])
    return ComparedModel(
        name=model.candidate.name,
        evaluation=after,
        comparison=comparison,
        has_comparable_loss=obstacle is None,
        mended=mended,
        broken=broken,
    )


def _why_losses_differ(first: ReadyModel, other: ReadyModel) -> str | None:
    """Return a clause that says why the two models' losses measure different things, or None if they do not."""
    jobs = first.job, other.job
    if not isinstance(first.job.dataset, ExampleDataset):  # A teacher has been checked against each model.
        return None
    if first.job.recipe.algorithm.preference_beta:
        is_same = first.has_reference and other.has_reference and len({job.files.fingerprint() for job in jobs}) == 1
        return None if is_same else "DPO's loss is measured against each model's own starting model, and those differ"
    if jobs[0].tokenizer.hf_tokenizer.get_vocab() != jobs[1].tokenizer.hf_tokenizer.get_vocab():
        return "the tokenizers differ, so a loss per token does not measure the same thing"
    if _loss_tokens(first) != _loss_tokens(other):
        return "the chat templates put different tokens in the loss"
    return None


def _loss_tokens(model: ReadyModel) -> list[int]:
    """Return a hash of the tokens in the loss for each held-out example."""
    dataset = model.job.dataset
    assert isinstance(dataset, ExampleDataset)
    examples = dataset.held_out or dataset.train
    rows = (examples.without_pixels(number).samples for number in range(len(examples)))
    return [hash(tuple(sample.ids[sample.loss_mask].tobytes() for sample in samples)) for samples in rows]


def _changed_rows(
    model: ReadyModel, before: Evaluation, after: Evaluation
) -> tuple[list[ChangedRow], list[ChangedRow]]:
    """Return the rows that got better and those that got worse. The chunks of long documents are not listed."""
    rows, hide = model.job.dataset.held_out_rows, secrets_of(model.job.recipe).hide
    if len(model.job.dataset.held_out or ()) != len(rows):
        return [], []
    old_samples, new_samples = _by_row(before.samples), _by_row(after.samples)
    mended: list[ChangedRow] = []
    broken: list[ChangedRow] = []
    for change in row_changes(before.score, after.score):
        if not change.direction or change.before is None or change.after is None:
            continue
        old, new = change.telling_samples(old_samples[change.row], new_samples[change.row], itemgetter("reward"))
        prompt, answer = _prompt_and_answer(row := rows[change.row])
        changed = ChangedRow(
            task_id=hide(row.id),
            prompt=hide(prompt),
            answer=new["answer"] if new else hide(answer),
            score_before=change.before,
            score_after=change.after,
            completion_before=old["completion"] if old else None,
            completion_after=new["completion"] if new else None,
        )
        (mended if change.direction > 0 else broken).append(changed)
    return mended, broken


def _by_row(samples: Sequence[SampleLine]) -> dict[int, list[SampleLine]]:
    by_row = defaultdict(list)
    for sample in samples:
        by_row[sample["group"]].append(sample)
    return by_row


def _prompt_and_answer(row: ParsedRow) -> tuple[str, str | None]:
    if isinstance(row, Document):
        return row.text, None
    if isinstance(row, Task):
        messages, answer = as_messages(row.prompt or f"Task {row.id}", "user"), None
    else:
        assert isinstance(row, ChatRow)
        chat = row.conversations[0]
        turn = chat.answer_turns[-1]
        messages, answer = chat.messages[:turn], shown_text(chat.messages[turn]["content"])
    question = next((message for message in reversed(messages) if message["role"] != "assistant"), messages[-1])
    return shown_text(question["content"]), answer
