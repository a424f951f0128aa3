"""Telling secrets from settings, and keeping them out of text."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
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
_WORDS = re.compile(r"[a-z]+([_./-]([a-z]+\d?|v?\d{1,2}))+")  # As in `reset_v2.txt`.
_PASSWORD = re.compile(rf"(?!{_WORDS.pattern}$)(?=.*[\d!@#$%^&]).{{6,}}")
_PASSWORD_NAME = re.compile(r"(^|_)pass(word|wd|phrase)$")
_OF_SERVICE = re.compile(r"(api|auth|access|private|account|secret|subscription|openai|azure)_key$")
_MIXED = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)")
_SHORTEST_KEY = 16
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


def is_hidden(name: object, value: object, is_variable: bool = False) -> bool:
    """Whether a value that a step uses is masked wherever it would be shown.

    Both the name and the value must look the part, unlike in `PROMPTS["reset_password"]`. A key of a
    known kind needs no name, and in an environment variable any word under a secret's name will do.
    """
    if hasattr(type(value), "get_secret_value"):
        return True
    if not _ONE_WORD.fullmatch(text := _text(value)) or _REGEX.search(text):
        return False
    if text.startswith(("sqlite:///", "duckdb:///")) or _NUMBER.fullmatch(text):
        return False
    words = _words(str(name))
    is_token = words.endswith("_token") and not _OF_TOKENIZER.search(words)
    if _KEY_NAME.search(words) or text.startswith("Bearer "):
        return True
    if is_variable and (is_token or _SECRET_NAME.search(words)):
        return True
    if _SECRET_NAME.search(words) or (words == "token" and len(text) >= _SHORTEST_KEY):
        return bool(_RANDOM_LOOKING.search(text) or _PASSWORD.fullmatch(text))
    is_key = _KNOWN_TOKEN.fullmatch(text) or _MAYBE_SECRET_NAME.search(words)
    return bool(is_key and _RANDOM_LOOKING.search(text))


def is_left_out(name: object, value: object, is_variable: bool = False) -> bool:
    """Whether a value only grants access, so that no hash has it and a new one repeats no call.

    A mistake here gives stale rows, so of the hidden values only those that look like real keys are.
    """
    if not is_hidden(name, value, is_variable) or _OF_HASH.search(words := _words(str(name))):
        return False
    if hasattr(type(value), "get_secret_value") or _PASSWORD_NAME.search(words):
        return True
    if (text := _text(value)).startswith(("Bearer ", "Basic ")):
        is_prose = text.partition(" ")[2].isalpha() and len(text) < _SHORTEST_KEY
        return bool(_SECRET_NAME.search(words)) or not is_prose
    return len(text) >= _SHORTEST_KEY and not (_WORDS.fullmatch(text) or _is_id(words, text))


def is_key_name(name: object) -> bool:
    """Whether a name, such as `api_key`, says by itself that its value grants access."""
    return bool(_KEY_NAME.search(_words(str(name))))


def _is_id(words: str, text: str) -> bool:
    """Whether it may be a hash or a label, as under `CACHE_KEY`. Those do not mix their cases."""
    is_doubtful = words.rpartition("_")[2] == "key" and not _OF_SERVICE.search(words)
    return is_doubtful and not (_MIXED.match(text) or _KNOWN_TOKEN.fullmatch(text))


def _text(value: object) -> str:
    if isinstance(value, bytes) and len(value) < 4096:
        return value.decode("latin-1")
    return value if isinstance(value, str) else ""


def environment_secrets(is_one: Callable[[str, str, bool], bool] = is_hidden) -> set[str]:
    """The values of the variables that are hidden, or of those that are left out."""
    values = ((name, value.strip()) for name, value in os.environ.items())
    return {value for name, value in values if len(value) > 7 and is_one(name, value, True)}


def without_assigned(text: str, filename: str) -> str:
    """A file of settings without its secrets, or a mask if the whole file is one."""
    if _PRIVATE_KEY.search(text) or is_left_out(filename.removesuffix(".txt"), text.strip()):
        return MASK
    return _ASSIGNMENT.sub(lambda pair: pair[1] if is_left_out(pair[1], pair[2]) else pair[0], text)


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
    elif isinstance(value, str):
        yield from (secret for _, secret in _in_urls(value))


def _in_urls(text: str) -> Iterator[tuple[str, str]]:
    """The passwords and signatures of a text's URLs, each after its name."""
    for url in _URL.findall(text) if "://" in text else ():
        yield from (("password", token or password) for token, password in _URL_LOGIN.findall(url))
        for name, value in _URL_ARGUMENT.findall(url):
            if _SIGNING_NAME.fullmatch(name) or is_secret(name, value):
                yield name, value


def _spellings(secret: str) -> set[str]:
    """A secret as it is, and as URLs, `repr` and JSON write it."""
    quoted = quote(secret, safe="", errors="replace")
    return {secret, unquote(secret), quoted, repr(secret)[1:-1], json.dumps(secret)[1:-1]}


def _masked(text: str, secrets: Iterable[str]) -> str:
    found = {form for secret in secrets for form in _spellings(secret)}
    for secret in sorted(found - {""}, key=len, reverse=True):
        if len(secret) > 7:
            text = text.replace(secret, MASK)
        else:  # So short a secret would mask parts of ordinary words.
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text)
    return text


def without_secrets(text: str) -> str:
    """`text`, fit to be hashed: without the passwords and signatures of its URLs."""
    return _masked(text, (v for name, v in _in_urls(text) if not _is_id(_words(name), v)))


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """`text`, fit to be shown. Unlike a hash, it can also do without what only may be a secret."""
    return _DOUBTFUL_ARGUMENT.sub(rf"\1{MASK}", _masked(text, {*secrets, *secrets_in(text)}))
