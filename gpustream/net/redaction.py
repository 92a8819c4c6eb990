"""Removes secrets from text that a server, a proxy or a library wrote.

An error often quotes the request, and seldom as it was sent. It may be percent-encoded, escaped
for JSON or HTML, in base64, in another case, wrapped over lines, or cut short. Searching for the
secret's exact text misses all of those. So the text is unescaped layer by layer, and at each layer
only its letters and digits are compared with those of the secret.
"""

import base64
import html
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote, urlsplit

from gpustream.wording import shorten

MASK = "<secret>"
LONGEST_TEXT = 2000

# A run of this many characters is hidden wherever in the secret it comes from.
_FRAGMENT = 8
# A shorter run is hidden if it is the start or the end of the secret, as a cut leaves it.
_REMNANT = 4
_LAYERS = 4

_ESCAPE = re.compile(
    r"(?P<bytes>(?:%|\\{1,16}x)[0-7][0-9a-f]|(?:(?:%|\\{1,16}x)[89a-f][0-9a-f])+)"
    r"|(?P<utf16>(?:\\{1,16}u[0-9a-f]{4})+)"
    r"|&(?:#[0-9]{1,7}|#x[0-9a-f]{1,6}|[a-z]{2,8});",
    re.IGNORECASE,
)
# Every URL of a service has some of these, and its errors need them to make sense.
_ORDINARY_WORDS = re.compile(
    r"api|v[0-9]{1,2}|(incoming)?(web)?hooks?|services|workflows|triggers|manual|paths|invoke|run"
    r"|powerautomate|automations|direct|slack|alerts?|events?|true|false"
    r"|bearer|basic|token|secret|password",
    re.IGNORECASE,
)
_PUBLIC_PARAMETERS = ("api-version", "sp", "sv", "wait")

_Span = tuple[int, int]


def redact(text: str, secrets: Iterable[str]) -> str:
    """Return the text with each secret masked, and cut to LONGEST_TEXT characters."""
    text = shorten(text, LONGEST_TEXT)
    forms = {form for secret in secrets if secret for form in _forms(secret)}
    if not forms:
        return text
    hidden = [False] * len(text)
    for layer, origins in _layers(text):
        for start, end in _find(layer, forms):
            first, last = origins[start][0], origins[end - 1][1]
            hidden[first:last] = [True] * (last - first)
    pieces = []
    for place, character in enumerate(text):
        if not hidden[place]:
            pieces.append(character)
        elif place == 0 or not hidden[place - 1]:
            pieces.append(MASK)
    return "".join(pieces)


def secrets_of_url(url: str) -> list[str]:
    """Return the parts of a webhook's URL that may be its password, in its path and its query."""
    parts = urlsplit(url)
    pieces = parts.path.split("/")
    for parameter in parts.query.split("&"):
        name, _, value = parameter.partition("=")
        if name not in _PUBLIC_PARAMETERS:
            # A name with no value is the secret itself, perhaps with the padding of base64.
            pieces.append(value if value.strip("=") else name)
    # Hiding every "1" would garble a message, and a piece so short protects nothing.
    return [
        piece for piece in pieces if len(piece) >= _REMNANT and not _ORDINARY_WORDS.fullmatch(piece)
    ]


def secrets_of_header(value: str) -> list[str]:
    """Return the value and its parts, since a server may quote a token without its scheme."""
    secrets = [value, *(word for word in re.split(r"[\s,;=]+", value) if len(word) >= _REMNANT)]
    if value.lower().startswith("basic "):
        try:
            secrets.append(base64.b64decode(value[6:]).decode().partition(":")[2])
        except ValueError:
            return secrets
    return [secret for secret in secrets if not _ORDINARY_WORDS.fullmatch(secret)]


def _forms(secret: str) -> Iterator[str]:
    """Yield the spellings of a secret that unescaping the text would not lead back to."""
    for layer, _ in _layers(secret):
        yield layer
        data = layer.encode(errors="replace")
        yield data.decode("latin-1")
        if len(data) >= _REMNANT:
            yield data.hex()
            # Inside a longer text, base64 has one of three alignments.
            for skipped in range(3):
                aligned = data[skipped:]
                yield base64.b64encode(aligned[: len(aligned) // 3 * 3]).decode()


def _layers(text: str) -> Iterator[tuple[str, list[_Span]]]:
    """Yield the text and each unescaping of it, with the span that each character came from."""
    origins = [(place, place + 1) for place in range(len(text))]
    for _ in range(_LAYERS):
        yield text, origins
        pieces, new_origins, done = [], [], 0
        for escape in _ESCAPE.finditer(text):
            start, end = escape.span()
            meaning = _unescape(escape)
            pieces += [text[done:start], meaning]
            new_origins += origins[done:start]
            new_origins += [(origins[start][0], origins[end - 1][1])] * len(meaning)
            done = end
        if not done:
            return
        text, origins = "".join(pieces) + text[done:], new_origins + origins[done:]


def _unescape(escape: re.Match[str]) -> str:
    """Return the text that a percent, backslash or HTML escape stands for."""
    if escape["bytes"]:
        return unquote(re.sub(r"\\+[xX]", "%", escape[0]))
    if escape["utf16"]:
        return bytes.fromhex(re.sub(r"\\+[uU]", "", escape[0])).decode("utf-16-be", "replace")
    return html.unescape(escape[0])


def _find(text: str, forms: set[str]) -> Iterator[_Span]:
    """Yield the spans of the text that hold a secret, or enough of one to give it away."""
    places = [place for place, character in enumerate(text) if character.isalnum()]
    letters = _letters(text)

    def starts_word(place: int) -> bool:
        return not text[max(place - 1, 0) : place].isalnum()

    def ends_word(place: int) -> bool:
        return not text[place : place + 1].isalnum()

    def follows_cut(place: int) -> bool:
        # A cut in the middle of an escape such as %2F leaves its digits before the rest.
        return starts_word(len(text[:place].rstrip("0123456789abcdefABCDEFux")))

    def spans_of(wanted: str) -> Iterator[_Span]:
        for number in _occurrences(wanted, letters):
            yield places[number], places[number + len(wanted) - 1] + 1

    for form in filter(None, forms):
        form_letters = _letters(form)
        # To mask a short secret inside an ordinary word would give it away.
        exact = ((start, start + len(form)) for start in _occurrences(form, text))
        for start, end in (*exact, *spans_of(form_letters)):
            if len(form) >= _FRAGMENT or (starts_word(start) and ends_word(end)):
                yield start, end
        for offset in range(len(form_letters) - _FRAGMENT + 1):
            if (fragment := form_letters[offset : offset + _FRAGMENT]) in letters:
                yield from spans_of(fragment)
        for length in range(_REMNANT, min(len(form_letters), _FRAGMENT)):
            if not _ORDINARY_WORDS.fullmatch(head := form_letters[:length]):
                yield from (span for span in spans_of(head) if ends_word(span[1]))
            if not _ORDINARY_WORDS.fullmatch(tail := form_letters[-length:]):
                yield from (span for span in spans_of(tail) if follows_cut(span[0]))


def _letters(text: str) -> str:
    """Return the letters and digits in lower case, with exactly one character for each."""
    return "".join(character.lower()[0] for character in text if character.isalnum())


def _occurrences(wanted: str, text: str) -> Iterator[int]:
    """Yield each position at which `wanted` begins in the text, overlapping ones too."""
    place = text.find(wanted) if wanted else -1
    while place >= 0:
        yield place
        place = text.find(wanted, place + 1)
