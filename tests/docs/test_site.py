"""A strict build of the site, which `.ci/run` makes, fails on each kind of broken link."""

import logging
import re
from pathlib import Path

import pytest

pytest.importorskip("mkdocs")

from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
EXTRA_PAGES = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "examples/README.md"]
NAVIGATION = ["index.md", "guides/gpu.md", "readme.md", "contributing.md", "changelog.md", "examples.md"]


def build_site(files):
    """Build a small repository that has these files, with the project's own site settings."""
    defaults = dict.fromkeys([*EXTRA_PAGES, "docs/index.md", "examples/job.yaml", "docs/site.css"], "")
    for name, text in (defaults | {"docs/guides/gpu.md": "# GPU\n\n## `doctor --full` & more\n"} | files).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    folders = {"docs_dir": str(Path("docs").resolve()), "site_dir": str(Path("site").resolve())}
    build(load_config(str(ROOT / "mkdocs.yml"), nav=NAVIGATION, strict=True, **folders))


def test_links_in_and_out_of_the_docs_folder_lead_to_the_right_pages():
    build_site(
        {
            "README.md": "# Title\n\n[a](docs/guides/gpu.md#doctor---full--more) [b](examples/README.md)",
            "examples/README.md": "# Examples\n\n[the recipe](job.yaml) `[not a link](gone.md)`",
            "docs/guides/gpu.md": "## `doctor --full` & more\n\n[c](../../README.md#title) [d](../index.md)",
        }
    )
    readme, examples, guide = (
        Path("site", page, "index.html").read_text() for page in ("readme", "examples", "guides/gpu")
    )
    assert '<a href="../guides/gpu/#doctor---full--more">a</a> <a href="../examples/">b</a>' in readme
    assert "<span>the recipe</span>" in examples
    assert '<a href="../../readme/#title">c</a> <a href="../../">d</a>' in guide
    assert not re.search(r'<(script|link|img)\b[^>]*(src|href)="(https?:)?//', readme)


@pytest.mark.parametrize(
    ("file", "text", "named"),
    [
        ("docs/index.md", "[a](gone.md)", "gone.md"),
        ("docs/index.md", "![a](gone.png)", "gone.png"),
        ("docs/index.md", "[a](#gone)", "#gone"),
        ("docs/index.md", "[a](guides/gpu.md#gone)", "#gone"),
        ("docs/index.md", "[a](../README.md#gone)", "#gone"),
        ("docs/index.md", "[a](../examples/gone.yaml)", "gone.yaml"),
        ("docs/index.md", "[a](/guides/gpu.md)", "/guides/gpu.md"),
        ("docs/index.md", "[a](changelog.md)", "changelog.md"),  # It would work on the site, but not as Markdown.
        ("docs/unlisted.md", "# Not in the navigation", "unlisted.md"),
        ("README.md", "[a](docs/guides/gpu.md#gone)", "#gone"),
        *[(page, "[a](gone.md)", "gone.md") for page in EXTRA_PAGES],
    ],
)
def test_a_broken_link_or_an_unlisted_page_fails_the_build(file, text, named, caplog):
    with caplog.at_level(logging.WARNING), pytest.raises(Abort):
        build_site({file: text})
    assert named in caplog.text
