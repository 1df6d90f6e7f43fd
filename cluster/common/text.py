"""Takes the control characters out of text that people will read."""


def printable(text: object) -> str:
    """Replaces the control characters that a terminal would obey with spaces, but keeps line breaks."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in str(text))


def one_line(text: object) -> str:
    """Makes text fit for a table's cell, in which a line break could pass for another row."""
    return printable(text).replace("\n", " ")
