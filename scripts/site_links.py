"""MkDocs hooks that connect the documentation site to the rest of the repository.

Every Markdown file links by relative paths, so that it also works as plain Markdown. MkDocs knows only the files in
`docs/`, so these hooks handle the others:

- The Markdown files in `EXTRA_PAGES` become pages of the site, and MkDocs validates their links like any others.
- A link to any other file, such as a source file or an example recipe, becomes plain text.
- A link to a file that does not exist logs a warning, which fails a strict build.
"""

import logging
import posixpath
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit
from xml.etree.ElementTree import Element

from markdown import Extension, Markdown
from markdown.treeprocessors import Treeprocessor
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

log = logging.getLogger("mkdocs.hooks.site_links")

EXTRA_PAGES = {
    "README.md": "readme.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "examples/README.md": "examples.md",
}
"""Maps a path in the repository to the page's name in the site's navigation."""

_LINK_ATTRIBUTES = {"a": "href", "img": "src"}


class RepositoryLinks(Extension, Treeprocessor):
    """Rewrites the relative links of the current page from repository paths to site paths."""

    root: Path
    page: Page

    def extendMarkdown(self, md: Markdown) -> None:
        # Run after Markdown has parsed the links (priority 20), and before MkDocs validates them (priority 0).
        md.treeprocessors.register(self, "repository_links", 10)

    def run(self, root: Element) -> None:
        for element in root.iter():
            if attribute := _LINK_ATTRIBUTES.get(element.tag):
                self._rewrite(element, attribute)

    def _rewrite(self, element: Element, attribute: str) -> None:
        link = urlsplit(element.get(attribute, ""))
        if link.scheme or link.netloc or not link.path or link.path.startswith("/"):
            return
        source = Path(self.page.file.abs_src_path).relative_to(self.root).as_posix()
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), unquote(link.path)))
        exists = not target.startswith("../") and (self.root / target).exists()
        if not exists:
            log.warning("%s links to %s, which is not in the repository.", source, link.path)
        if exists and (in_site := self._site_path(target)):
            relative = posixpath.relpath(in_site, posixpath.dirname(self.page.file.src_uri) or ".")
            element.set(attribute, link._replace(path=quote(relative)).geturl())
        else:
            element.tag = "span"
            element.attrib.clear()

    def _site_path(self, path: str) -> str | None:
        """Return where the site has this file of the repository, or None if it does not have it."""
        if path.startswith("docs/") and (self.root / path).is_file():
            return path.removeprefix("docs/")
        return EXTRA_PAGES.get(path)


_links = RepositoryLinks()


def on_config(config: MkDocsConfig) -> None:
    _links.root = Path(config.docs_dir).parent
    config.markdown_extensions.append(_links)


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path, name in EXTRA_PAGES.items():
        if (_links.root / path).is_file():
            files.append(File.generated(config, name, abs_src_path=str(_links.root / path)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> None:
    _links.page = page
