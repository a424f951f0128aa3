"""Telling secrets from settings, and keeping them out of text."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MASK = "***"
_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|secret|credentials?|authorization|bearer|apikey"
    r"|(api|access|private|account|secret)_key(_id)?|connection_string"
    r"|(api|access|auth|bearer|session|refresh|hf|sas|github)_token)$"
)
# These also name ordinary settings (`pad_token`, `sort_key`), so the value has to look the part.
_MAYBE_SECRET_NAME = re.compile(r"(^|_)(token|key|auth)$")
_TOKEN = re.compile(r"(?=.*\d)[\w\-.=+/]{20,}|(?i:.*secret.*)")
_KNOWN_TOKEN = re.compile(r"(sk-|hf_|ghp_|Bearer )[\w\-.=+/]{8,}")
_URL = re.compile(r"\b[a-z][a-z0-9+]*://[^\s'\"<>]+")
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+(?=@[^/]*(/|$))")
_URL_SIGNATURE = re.compile(
    r"(?i)(?<=[?&])([\w-]*(?:sig|signature|token|key|keyid|secret|password|credential))=([^&#]+)"
)


def is_secret(name: object, value: object) -> bool:
    """Whether a named value grants access, so that it neither shapes rows nor may be shown."""
    if hasattr(type(value), "get_secret_value"):
        return True
    if not isinstance(value, str | bytes):
        return False
    text = value if isinstance(value, str) else value.decode("latin-1")
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", str(name)).lower()
    return bool(
        _SECRET_NAME.search(words)
        or _KNOWN_TOKEN.fullmatch(text)
        or (_MAYBE_SECRET_NAME.search(words) and len(text) < 4096 and _TOKEN.fullmatch(text))
    )


def secrets_in(value: Any, name: object = "") -> Iterator[str]:
    """The secret strings in nested options, including those inside URLs."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, key)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from secrets_in(item, name)
    elif hasattr(type(value), "get_secret_value"):
        yield from secrets_in(value.get_secret_value(), "secret")
    elif isinstance(value, str) and is_secret(name, value):
        yield value
    elif isinstance(value, str) and "://" in value:
        for url in _URL.findall(value):
            if url.startswith("hf://"):  # There, `@` names a revision.
                continue
            if login := _URL_PASSWORD.search(url):
                yield login[0].split(":", 1)[-1]
            yield from (match[2] for match in _URL_SIGNATURE.finditer(url))


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` without these secrets, and without the passwords and signatures of its URLs."""
    for secret in sorted({*secrets, *secrets_in(text)}, key=len, reverse=True):
        # A very short secret would mask parts of ordinary words.
        pattern = re.escape(secret) if len(secret) > 7 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, MASK, text) if secret else text
    return text
