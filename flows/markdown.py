"""Markdown for a report, in which any text stays text and fits the UI's narrow column.

The UI renders HTML, fetches images and splits table cells on pipes. It wraps neither a long word
nor the lines of a code block.
"""

import re
import textwrap
from collections.abc import Collection, Iterable, Sequence

from prefect_chunks.storage.redact import redact

BLOCK_WIDTH = 64
_LONGEST_WORD = 24  # Two such columns fit side by side.


class Quoting:
    """Shows the user's text without the job's secrets."""

    def __init__(self, secrets: Collection[str]) -> None:
        self._secrets = secrets

    def cut(self, text: str, most: int) -> str:
        text = redact(text, self._secrets)  # First, since half of a secret would not be found.
        return text if len(text) <= most else f"{text[:most]}… ({len(text):,} characters)"

    def inline(self, text: str, most: int = 120, longest_word: int = _LONGEST_WORD) -> str:
        """Code spans on one line. A long word goes on in a new span, before which a line may end."""
        shown = " ".join(self.cut(text, most).split()).replace("`", "'").replace("|", "¦")
        spans = re.sub(rf"(\S{{{longest_word}}})(?=\S)", r"\1` `", shown)
        return f"`{spans}`" if shown else ""

    def block(self, text: str, indent: str = "") -> str:
        """A code block that keeps the text's lines. `indent` starts the rest of a wrapped line."""
        wrapper = textwrap.TextWrapper(
            BLOCK_WIDTH, subsequent_indent=indent, break_on_hyphens=False
        )
        lines = redact(text, self._secrets).splitlines()
        return "\n".join(f"    {part}" for line in lines for part in wrapper.wrap(line) or [""])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *rows])
