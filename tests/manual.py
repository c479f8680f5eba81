"""The manual's code blocks, by page and number."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return {
        f"{page.stem}-{number}": block
        for page in PAGES
        for number, block in enumerate(
            re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())
        )
    }


BLOCKS, SHELL = blocks("python"), blocks("sh")
ON_RAY = [name for name, block in BLOCKS.items() if 'engine="ray"' in block]
"""The blocks that need a Ray cluster."""
_SHOWN = re.compile(r"(?s)```python\n((?:(?!```).)*)```\n\n```text\n(.*?)```")
OUTPUT = dict(pair for page in PAGES for pair in _SHOWN.findall(page.read_text()))
"""By a block's code, what the manual says that it prints."""
