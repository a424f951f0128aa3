"""A helper in a module of its own, as projects have them."""


def tidy(text: str) -> str:
    return text.strip()
