"""Files that a client attaches to a message."""

import base64
import codecs
import contextlib
import re

from rimuru.text.chat import Media, joined

_TEXT_TYPES = re.compile(
    r"text/.+|application/(.+\+|x-)?(json|xml|yaml|toml|javascript|sql|sh)", re.IGNORECASE
)


def file_part(url: str, name: str = "", kind: str = "file") -> str | Media:
    """The text in a Base64 data URL, after the file's name. Any other file is media."""
    header, _, payload = url.partition(";base64,")
    if _TEXT_TYPES.fullmatch(header.removeprefix("data:").partition(";")[0][:100]):
        with contextlib.suppress(ValueError):
            data = base64.b64decode(payload)
            encoding = "utf-16" if data[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig"
            return joined(name, data.decode(encoding))
    return Media("image", url) if header[:11].lower() == "data:image/" else Media(kind)
