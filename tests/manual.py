"""The manual's code blocks, by page and number."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(language):
    return {
        f"{page.stem}-{number}": block
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        for number, block in enumerate(
            re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())
        )
    }


BLOCKS, SHELL = blocks("python"), blocks("sh")
