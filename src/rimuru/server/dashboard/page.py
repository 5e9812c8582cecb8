"""The page, with its style and scripts inside it: `--api-key` leaves only the one path open."""

import base64
import functools
import hashlib
from importlib import resources

from fastapi.responses import HTMLResponse

_SCRIPTS = ("server.js", "charts.js", "panels.js", "markdown.js", "attachments.js", "chat.js", "status.js")


def page() -> HTMLResponse:
    html, policy = _assemble()
    return HTMLResponse(html, headers={"content-security-policy": policy, "cache-control": "no-cache"})


@functools.cache
def _assemble() -> tuple[str, str]:
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    html = _read("page.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html, policy


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
