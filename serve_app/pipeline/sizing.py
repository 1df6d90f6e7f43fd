"""How many tokens a prompt has, without the model's tokenizer."""

import string

_LETTERS = string.ascii_letters.encode() + bytes(range(0x80, 0xC0))
"""With the bytes that continue a character in UTF-8."""
_LONGEST_TOKEN_BYTES = 6


def estimate_tokens(text: bytes, *, besides: bytes = b"") -> int:
    """Tokenizers begin a token at about each space, digit, punctuation mark and character beyond ASCII."""
    marks = len(text.translate(None, _LETTERS)) - len(besides.translate(None, _LETTERS))
    return max(1, marks, (len(text) - len(besides)) // _LONGEST_TOKEN_BYTES)


def estimate_input(given: str | list[int]) -> int:
    """Takes text or token ids."""
    return estimate_tokens(given.encode()) if isinstance(given, str) else len(given)
