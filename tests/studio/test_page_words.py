import ast
import re
from pathlib import Path

import pytest

import trimtab
from trimtab.core.errors import InputError
from trimtab.inference.prompt_gaps import describe_prompt_gaps
from trimtab.studio.views.page_words import in_page_words, split_overrides


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        (
            "--out: x holds an export. Add --force to replace it.",
            'Destination: x holds an export. Tick "Replace an earlier export" to replace it.',
        ),
        ("--to ollama: no template. Use --to hf.", "Format: no template. Use the format Merged."),
        ("It is rounded away. --quantize f32 keeps all of it.", "It is rounded away. Precision f32 keeps all of it."),
        ("It is damaged. Restore it, or use --restart.", "It is damaged. Restore it, or start a new run."),
        ("Export it --to verl or trl.", "Export it to verl or trl."),
        ("Load it in float32 (in vLLM, --dtype float32).", None),
        ("Merge it with trimtab export --to hf, and name that folder.", None),
        ("/runs/a--step/x and --outfile", None),
    ],
)
def test_a_message_names_controls_in_place_of_flags(message, reworded):
    assert in_page_words(message) == (reworded or message)


def test_no_remedy_of_an_export_keeps_a_flag():
    source = Path(trimtab.__file__).parent
    files = [
        *(source / "export").rglob("*.py"),
        *(source / name for name in ("commands/export_job.py", "runs/saved_run.py", "runs/folder.py")),
    ]
    remedies = [
        text.value
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if (isinstance(node, ast.keyword) and node.arg == "remedy")
        or (isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "remedy")
        for text in ast.walk(node.value)
        if isinstance(text, ast.Constant) and " --" in str(text.value)
    ]
    assert len(remedies) > 15
    without_commands = [re.split("trimtab export|ollama create|git clone", in_page_words(text))[0] for text in remedies]
    assert [text for text in without_commands if " --" in text] == []


def test_overrides_are_split_like_a_command_line():
    assert split_overrides(r' a=1  b="x y#" c=C:\rows ', "Overrides") == ("a=1", "b=x y#", r"c=C:\rows")
    with pytest.raises(InputError, match="Overrides: a quote is not closed"):
        split_overrides('a="x', "Overrides")


def test_a_chat_says_what_it_lacks_of_the_training_prompts():
    assert (
        describe_prompt_gaps({"env": {"max_turns": 8}, "chat": {"system": "Hi"}}, {"column_roles": {"prompt": ["q"]}})
        == []
    )
    for tree, summary in [({"env": {"tools": ["python"]}}, {}), ({}, {"column_roles": {"tools": ["functions"]}})]:
        assert "trained with tools" in describe_prompt_gaps(tree, summary)[0]
    assert "own system prompts" in describe_prompt_gaps({}, {"column_roles": {"system": ["system"]}})[0]
