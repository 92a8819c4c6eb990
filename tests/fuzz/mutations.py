"""Changes to text that libFuzzer's changes to bytes would seldom come upon.

The fuzzer sees no coverage inside a regular expression, so it cannot learn a line's form by itself.
"""

import random
import re

_NUMBER = re.compile(rb"\d+")
_WORD = re.compile(rb"[\w.%]+")
_EXTREMES = [
    text.encode()
    for text in (
        *("", "0", "00", "-1", "13", "24", "60", "99", "1969", "2262", "9999", "0.5", "0x", "1_0"),
        *("1e308", "1e999", "1e-9999999", "nan", "inf", "²", "٣", "9" * 400, "9" * 4400),
        *(str(2**bits + offset) for bits in (31, 32, 53, 63, 64) for offset in (-1, 0)),
    )
]
_AWKWARD = [text.encode() for text in (*" \t\r\n\0\\\"',;[]{}()=İßſ\x85\u2028\ufeff", r"\ud800")]


class Mutator:
    """Half of the time it leaves the input to libFuzzer's own `mutate_bytes`."""

    def __init__(self, seeds, mutate_bytes):
        self._lines = [line for seed in seeds for line in seed.splitlines(keepends=True)]
        self._words = sorted({word for seed in seeds for word in _WORD.findall(seed)})
        self._mutate_bytes = mutate_bytes

    def __call__(self, data, most_bytes, seed):
        chance = random.Random(seed)
        if chance.random() < 0.5:
            return self._mutate_bytes(data, most_bytes)
        changes = self._add_line, self._change_number, self._change_word, self._repeat_piece
        return chance.choice(changes)(data, chance)[:most_bytes]

    def _add_line(self, data, chance):
        lines = data.splitlines(keepends=True)
        lines.insert(chance.randint(0, len(lines)), chance.choice(self._lines))
        return b"".join(lines)

    def _change_number(self, data, chance):
        return _replace_one(_NUMBER, chance.choice(_EXTREMES), data, chance)

    def _change_word(self, data, chance):
        word = chance.choice(self._words if chance.random() < 0.7 else _AWKWARD)
        return _replace_one(_WORD, word, data, chance)

    def _repeat_piece(self, data, chance):
        """A long run is what makes a pattern backtrack, or a parser recurse."""
        start = chance.randint(0, len(data))
        piece = data[start : start + chance.choice((1, 1, 2, 3, 8))]
        return data[:start] + piece * chance.choice((2, 40, 3000)) + data[start:]


def _replace_one(pattern, new, data, chance):
    if not (matches := list(pattern.finditer(data))):
        return data + new
    start, end = chance.choice(matches).span()
    return data[:start] + new + data[end:]
