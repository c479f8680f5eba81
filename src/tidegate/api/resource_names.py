"""Names of custom resources that were probably meant to be built-in ones."""

from __future__ import annotations

import re

_SPELLINGS = {
    "CPU": ("cpu", "vcpu", "core", "cpucore", "processor", "cup"),
    "GPU": ("gpu", "nvidiacomgpu", "gup"),
    "memory": ("memory", "mem", "ram"),
    "object_store_memory": (
        "objectstorememory",
        "objectstoremem",
        "objectstoragememory",
        "objectstore",
        "objectmemory",
        "storememory",
        "objstorememory",
        "plasmamemory",
    ),
}
_AFFIXES = re.compile(r"(?:num(?:berof|ber)?|n|total|max)?(.+?)s?(?:count|size|bytes|[kmgt]i?b)?")


def likely_meant(name: str) -> str | None:
    """Return the built-in resource of which `name` looks like a misspelling, if there is one."""
    import difflib

    if name in _SPELLINGS:
        return None
    letters = re.sub(r":\s*[0-9].*|[^a-z0-9]", "", name.lower())  # Also `CPU:2`, with no space.
    stem = _AFFIXES.fullmatch(letters)
    for built_in, spellings in _SPELLINGS.items():
        if letters in spellings or (stem and stem[1] in spellings):
            return built_in
        similar = [each for each in spellings if _may_be_a_typo(letters, each)]
        if difflib.get_close_matches(letters, similar, cutoff=0.83):
            return built_in
    return None


def _may_be_a_typo(typed: str, word: str) -> bool:
    """One letter off a short word is another word: TPU, NPU and HPU are real."""
    return len(word) > 4 and typed[:1] == word[0] and abs(len(typed) - len(word)) <= 1
