"""Users' text, made safe to print."""


def printable(text: str) -> str:
    """On one line, with control characters, direction overrides and halves of characters spelt out."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
