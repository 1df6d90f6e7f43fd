"""Changes one place in a JSON value at random."""

_NUMBERS = (0, 1, -1, 2**53, 1e-300, 1e300)
_TEXTS = ("", "\x1b[2J\x00", "x" * 5000, "1970-01-01T00:00:00Z", "2999-01-01T00:00:00Z")
_WORDS = ("ready", "lost", "failed", "sleeping", "draining", "stopping", "restart_required", "stop", "tool_calls")
_ANYTHING = (*_NUMBERS, *_TEXTS, None, True, False, [], {}, [None], [[]], [{}], {"": {}})


def garbled(value, dice):
    """The new value is often of the old one's type, so that it gets past a check of types."""
    holder, key = dice.choice(list(_places(value)))
    alike = {str: _TEXTS + _WORDS, int: _NUMBERS, float: _NUMBERS}.get(type(holder[key]), _ANYTHING)
    holder[key] = dice.choice(dice.choice([alike, _ANYTHING]))
    return value


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])
