"""Telling secrets from settings, and keeping them out of text."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
_KEY_NAME = re.compile(
    r"(^|_)(apikey|(api|access|private|account|secret)_key(_id)?|connection_string"
    r"|(client|webhook)_secret|(api|access|auth|bearer|session|refresh|hf|sas|github)_token)$"
)
_SECRET_NAME = re.compile(
    _KEY_NAME.pattern
    + "|(^|_)(password|passwd|passphrase|secret|credentials?|authorization|bearer)$"
)
# These also name ordinary settings (`pad_token`, `sort_key`), so the value has to look the part.
_MAYBE_SECRET_NAME = re.compile(r"(^|_)(token|key|auth)$")
_OF_TOKENIZER = re.compile(r"(^|_)([be]o[st]|pad|sep|unk|cls|mask|start|stop|end|special)_token$")
_TOKEN = re.compile(r"(?=.*\d)[\w\-.=+/%]{20,}|(?i:.*secret.*)")
_KNOWN_TOKEN = re.compile(r"(sk-|hf_|ghp_|Bearer )[\w\-.=+/]{8,}")
_RANDOM_LOOKING = re.compile(r"(?=[A-Za-z]*\d+[A-Za-z]+\d)[A-Za-z0-9]{12}|[A-Za-z0-9]{30}")
# Not a sentence, and not a placeholder such as `[PASSWORD]` or `***`.
_ONE_WORD = re.compile(r"(Bearer |Basic )?(?![\[<*{])[!-~]{3,4096}")
_REGEX = re.compile(r"(\[[^]]{0,40}(a-z|A-Z|0-9|\\w)[^]]{0,40}]|\\[wdS])[+*{]")  # Which finds keys.
_NUMBER = re.compile(r"\d{1,5}|\d\.\d+")
_OF_HASH = re.compile("(^|_)(hash|hashing|salt|pepper|pseudonym[a-z]*)_")
_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----(\\[rn]|\s)+([\w+/]{20}|Proc-Type)")
# Not a plain word, and not a name such as `reset_v2.txt`.
_PASSWORD = re.compile(r"(?![a-z]+([_./-]([a-z]+\d?|v?\d{1,2}))+$)(?=.*[\d!@#$%^&]).{6,}")
_ASSIGNMENT = re.compile(r"""\b([\w-]{1,64})["']? *[:=] *["']?([^\s"',]+)(?=["',]|\s*$|\r?\n)""")
_URL = re.compile(r"\b[a-z][a-z0-9+]*://[^\s'\"<>]+")
# Outside HTTP, a name without a password is a user, a container or a revision.
_URL_LOGIN = re.compile(r"\bhttps?://([^/?#:]+)@|://[^/?#:]*:([^/?#]+)@")
_URL_ARGUMENT = re.compile(r"(?<=[?&])([\w-]+)=([^&#]+)")
_SIGNING_NAME = re.compile(r"(?i)token|jwt|(.*[-_])?sig|.*(signature|accesskeyid)")
_DOUBTFUL_ARGUMENT = re.compile(r"(?i)([?&](?:[\w-]*(?:token|key|auth)|code)=)[^&#\s'\"<>]+")


class SecretText(str):
    """Text that is a secret whatever it is called, such as the value of a Prefect block."""

    def get_secret_value(self) -> str:
        return str.__str__(self)


def is_secret(name: object, value: object) -> bool:
    """Whether a named value may grant access, so that it must not be shown."""
    if hasattr(type(value), "get_secret_value"):
        return True
    if not isinstance(value, str | bytes):
        return False
    text = value if isinstance(value, str) else value.decode("latin-1")
    words = _words(str(name))
    return bool(
        _SECRET_NAME.search(words)
        or _KNOWN_TOKEN.fullmatch(text)
        or (_MAYBE_SECRET_NAME.search(words) and len(text) < 4096 and _TOKEN.fullmatch(text))
    )


def is_surely_secret(name: object, value: object) -> bool:
    """Whether a value cannot be text that shapes rows, as `PROMPTS["reset_password"]` is.

    Both the name and the value must look the part, unless the value is a key of a known kind.
    """
    if hasattr(type(value), "get_secret_value"):
        return True
    text = value.decode("latin-1") if isinstance(value, bytes) and len(value) < 4096 else value
    if not isinstance(text, str) or not _ONE_WORD.fullmatch(text) or _REGEX.search(text):
        return False
    words = _words(str(name))
    if text.startswith(("sqlite:///", "duckdb:///")) or _NUMBER.fullmatch(text):
        return False
    if _KEY_NAME.search(words) or text.startswith("Bearer "):
        return True
    if _SECRET_NAME.search(words) or (words == "token" and len(text) > 15):
        return bool(_RANDOM_LOOKING.search(text) or _PASSWORD.fullmatch(text))
    is_key = _KNOWN_TOKEN.fullmatch(text) or _MAYBE_SECRET_NAME.search(words)
    return bool(is_key and _RANDOM_LOOKING.search(text))


def is_secret_variable(name: str, value: str) -> bool:
    """Likewise for an environment variable, where one word under a secret's name is a secret."""
    words = _words(name)
    is_token = words.endswith("_token") and not _OF_TOKENIZER.search(words)
    is_named = is_token or _SECRET_NAME.search(words)
    return is_surely_secret("api_key" if is_named else name, value)


def is_for_hashing(name: object) -> bool:
    """Whether a secret of this name shapes rows, so that it counts although it is never shown."""
    return bool(_OF_HASH.search(_words(str(name))))


def environment_secrets(for_hashing: bool = True) -> set[str]:
    values = ((k, v.strip()) for k, v in os.environ.items() if for_hashing or not is_for_hashing(k))
    return {v for name, v in values if len(v) > 7 and is_secret_variable(name, v)}


def without_assigned(text: str, filename: str) -> str:
    """A file of settings without its secrets, or a mask if the whole file is one."""
    if _PRIVATE_KEY.search(text) or is_surely_secret(filename.removesuffix(".txt"), text.strip()):
        return MASK

    def without_secret(pair: re.Match[str]) -> str:
        is_left_out = is_surely_secret(pair[1], pair[2]) and not is_for_hashing(pair[1])
        return pair[1] if is_left_out else pair[0]

    return _ASSIGNMENT.sub(without_secret, text)


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower().strip("_")


def secrets_in(value: Any, name: object = "") -> Iterator[str]:
    """The secret strings in nested options, including those inside URLs."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, key)
    elif isinstance(value, tuple) and name == "auth":  # A user and a password, to HTTP clients.
        yield from secrets_in(list(value[1:2]), "password")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from secrets_in(item, name)
    elif hasattr(type(value), "get_secret_value"):
        yield from secrets_in(value.get_secret_value(), "secret")
    elif isinstance(value, bytes) and is_secret(name, value):
        yield value.decode("latin-1")
    elif isinstance(value, str) and is_secret(name, value):
        yield value.removeprefix("Bearer ").removeprefix("Basic ")
    elif isinstance(value, str) and "://" in value:
        for url in _URL.findall(value):
            yield from (token or password for token, password in _URL_LOGIN.findall(url))
            for key, text in _URL_ARGUMENT.findall(url):
                if _SIGNING_NAME.fullmatch(key) or is_secret(key, text):
                    yield text


def _spellings(secret: str) -> set[str]:
    """A secret as it is, and as URLs, `repr` and JSON write it."""
    quoted = quote(secret, safe="", errors="replace")
    return {secret, unquote(secret), quoted, repr(secret)[1:-1], json.dumps(secret)[1:-1]}


def without_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` without these secrets, and without the passwords and signatures of its URLs."""
    found = {form for secret in {*secrets, *secrets_in(text)} for form in _spellings(secret)}
    for secret in sorted(found - {""}, key=len, reverse=True):
        if len(secret) > 7:
            text = text.replace(secret, MASK)
        else:  # So short a secret would mask parts of ordinary words.
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text)
    return text


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """`text`, fit to be shown. Unlike a hash, it can also do without what only may be a secret."""
    return _DOUBTFUL_ARGUMENT.sub(rf"\1{MASK}", without_secrets(text, secrets))
