"""The `encrypted_content` of an item, which clients send back unread even if they drop the item's other fields.

It is encoded and not encrypted, since it holds only what its client may read anyway.
"""

import base64

_PREFIX = "slotbook1:"


def to_opaque(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def from_opaque(content: str | None) -> str | None:
    """Returns None for content that another server made."""
    if not content or not content.startswith(_PREFIX):
        return None
    try:
        return base64.b64decode(content.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return None
