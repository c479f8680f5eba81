"""The page as one file, and a policy under which nothing else loads or runs."""

from __future__ import annotations

import base64
import hashlib
from importlib import resources

_SCRIPTS = "dom.js", "charts.js", "words.js", "work.js", "views.js", "page.js"


def page_file(data: bytes = b"") -> tuple[bytes, str]:
    """`data` is the JSON of a report. Without it, the page asks its server."""
    folder = resources.files(__package__) / "page"
    style, html = ((folder / name).read_text("utf-8") for name in ("page.css", "page.html"))
    script = "".join((folder / name).read_text("utf-8") for name in _SCRIPTS)
    style_hash, script_hash = (
        f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
        for text in (style, script)
    )
    policy = (
        f"default-src 'none'; style-src {style_hash}; script-src {script_hash}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    for name, text in {"policy": policy, "style": style, "script": script}.items():
        html = html.replace(f"/* {name} */", text)
    # JSON has "<" only within strings, where this escape means the same and ends no element.
    return html.encode().replace(b"/* data */", data.replace(b"<", rb"\u003c")), policy
