"""No secret survives in an error, however the request is quoted there."""

import asyncio
import base64
import html
import json
import random
import string
from urllib.parse import quote, quote_plus, unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpustream.net.redaction import redact, secrets_of_header, secrets_of_url
from gpustream.options import Secret
from gpustream.sinks.base import Retry
from gpustream.sinks.webhook.sink import Webhook, WebhookOptions
from tests.support.agent import gpustream
from tests.support.records import alert

# No escape, and no word of the text around a secret, has any of these. So what is left of a secret
# can be counted, whatever was done to it.
TELLTALES = "GHJKNVWYZ"
ENCODINGS = {
    "percent": lambda text: quote(text, safe=""),
    "form": quote_plus,
    "decoded": unquote,
    "json": json.dumps,
    "php": lambda text: json.dumps(text).replace("/", "\\/"),
    "go": lambda text: text.replace("&", "\\u0026").replace("<", "\\u003c").replace("+", "\\u002B"),
    "html": html.escape,
    "owasp": lambda text: "".join(one if one.isalnum() else f"&#x{ord(one):x};" for one in text),
    "bytes": lambda text: repr(text.encode()),
    "lower": str.lower,
}
secrets = st.lists(
    st.tuples(
        st.text(TELLTALES, min_size=3, max_size=9),
        st.sampled_from(["", *"/+=&<\"'\\ -_%", "%2F", "%3d", "&amp;", "ä"]),
    ),
    min_size=3,
    max_size=6,
).map(lambda parts: "".join(map("".join, parts)))


def left_of_it(text):
    return sum(character in TELLTALES for character in text.upper())


@settings(max_examples=200)
@given(secrets, st.lists(st.sampled_from(sorted(ENCODINGS)), max_size=2), st.data())
def test_a_secret_is_gone_however_it_is_encoded_wrapped_or_cut(secret, encodings, data):
    text = f"bad param: id={secret} (code 12)"
    for name in encodings:
        text = ENCODINGS[name](text)
    assert left_of_it(text) >= 9
    assert left_of_it(redact(text, [secret])) == 0
    place = data.draw(st.integers(0, len(text)))
    # A cut can leave up to three characters, which cannot be told from ordinary text.
    assert left_of_it(redact(text[:place] + "...", [secret])) <= 3
    assert left_of_it(redact("..." + text[place:], [secret])) <= 3


@given(
    st.integers(), st.integers(0, 5), st.sampled_from([base64.b64encode, base64.urlsafe_b64encode])
)
def test_a_secret_is_gone_from_base64(seed, offset, encode):
    secret = "".join(random.Random(seed).choices(string.ascii_letters + "/+~?", k=30))
    text = encode(f"{'x' * offset}{secret}".encode()).decode()
    assert len(redact(text, [secret]).replace("<secret>", "")) <= (offset + 2) * 4 // 3 + 5


@given(st.text(), st.lists(st.text(), max_size=3))
def test_any_text_can_be_redacted(text, own):
    assert text not in own or not text or redact(text, own) == "<secret>"
    assert redact(text, []) == text


def test_the_rest_of_an_error_stays_readable():
    url = "https://h/api/webhooks/1234567890/Qx7vKp2mWz9?api-version=1&sp=%2Ftriggers%2Frun&n=1"
    own = [*secrets_of_url(url), *secrets_of_header("Bearer my-token"), "or"]
    said = "Unknown Webhook: invalid token for api-version 1 at /api/webhooks/1234567890/qx7v..."
    assert redact(said, own) == (
        "Unknown Webhook: invalid token for api-version 1 at /api/webhooks/<secret>/<secret>..."
    )


def test_a_server_may_quote_the_password_of_a_basic_header():
    own = secrets_of_header("Basic " + base64.b64encode(b"ann:hunter2").decode())
    assert redact("ann may not log in with hunter2", own) == "ann may not log in with <secret>"


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 404 No\r\nConnection: close\r\n\r\n%b",
        b"HTTP/1.1 500 No\r\nConnection: close\r\n\r\n" + b"." * 255 + b"%b",
        b"%b",  # aiohttp quotes the line and the URL when an answer is not HTTP.
        b"HTTP/1.1 200 OK\r\nX-Echo %b",
    ],
)
async def test_a_server_that_echoes_the_request_leaks_nothing(answer):
    requests = []

    async def echo(reader, writer):
        requests.append(await reader.readuntil(b"}}"))
        writer.write(answer % requests[0].replace(b"\r\n", b" "))
        writer.close()

    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        path = "/h/ZQPATH77?sp=%2Ftriggers%2Frun&sig=ZQSIG%2F9%2Bx%3D&ZQFLAG"
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}{path}"
        headers = {"X-Key": Secret("Key ZQHEAD")}
        sink = Webhook(WebhookOptions(url=Secret(url), token=Secret("ZQTOKEN"), headers=headers))
        with pytest.raises(Retry) as caught:
            await sink.write([alert(0)])
        await sink.close()
    assert requests[0].split()[1] == path.encode(), "a signed URL is sent as it was written"
    assert "ZQ" not in str(caught.value)


def test_a_running_agent_shows_the_secret_nowhere(receiver, start):
    receiver.statuses = [503] * 1000
    sink = {"type": "webhook", "url": f"{receiver.url}/in?sp=%2Frun&sig=ZQSECRET%2F1"}
    agent = start(
        sources=[{"type": "simulated"}, {"type": "internal", "interval": "100ms"}],
        sinks=[sink | {"records": ["sample"], "flush_interval": "0s"}, {"type": "stdout"}],
    )
    agent.wait_for(lambda: "sig=<secret>" in json.dumps(agent.records()))
    status = gpustream("status", "--json").stdout
    assert "sig=<secret>" in status
    assert "sig=<secret>" in agent.log
    assert "ZQ" not in status + agent.log + json.dumps(agent.records())
