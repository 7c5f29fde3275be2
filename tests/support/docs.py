"""The manual's pages and their code blocks."""

import re
from typing import NamedTuple

from tests.support.parts import ROOT

GUIDES = [ROOT / "docs/index.md", *sorted((ROOT / "docs/guides").glob("*.md"))]
"""Their blocks depend on each other, so tests/project/test_guides.py runs each page from top to bottom."""
REFERENCE = [page for page in sorted((ROOT / "docs").glob("*.md")) if page not in GUIDES]
PAGES = [ROOT / "README.md", *GUIDES, *REFERENCE, ROOT / "CHANGELOG.md"]

_BLOCK = re.compile(r"^(<!-- run by [^>]+ -->\n)?```(\w+)\n(.*?)^```$|^#+ (.*?)$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    heading: str
    language: str
    code: str


def blocks(language=None, guide=None):
    """Of one guide, or else of all other pages, but for those that are marked as having a test of their own."""
    for page in [guide] if guide else [page for page in PAGES if page not in GUIDES]:
        heading = ""
        for skipped, found, code, title in _BLOCK.findall(page.read_text()):
            heading = title or heading
            if found and language in (found, None) and not skipped:
                yield Block(page.name, heading, found, code)


def recipe(heading, language="python"):
    (code,) = [block.code for block in blocks(language) if (block.page, block.heading) == ("deploying.md", heading)]
    return code
