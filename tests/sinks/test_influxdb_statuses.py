"""What InfluxDB 2 and 3 can answer, from a small local server that stands in for them."""

import time
from types import SimpleNamespace

import pytest
from aiohttp import web

from gpustream.formats import line
from gpustream.options import Secret
from gpustream.sinks.base import PartlyRejected, Rejected, Retry, Unavailable
from gpustream.sinks.influxdb.options import InfluxOptions
from gpustream.sinks.influxdb.sink import InfluxDb
from tests.support.records import sample
from tests.support.servers import free_port

RECORDS = [sample(0, up=1), sample(1, up=1)]


@pytest.fixture
async def server():
    state = SimpleNamespace(requests=[], answer={"status": 204})

    async def handle(request):
        state.requests.append((request, await request.read()))
        return web.Response(**state.answer)

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    url = f"http://127.0.0.1:{port}/behind/proxy"
    state.sink = InfluxDb(InfluxOptions(url=url, org="a&b c", bucket="g/x", token=Secret("t0k3n")))
    await state.sink.open()
    yield state
    await state.sink.close()
    await runner.cleanup()


async def test_the_request(server):
    await server.sink.write(RECORDS)
    [(request, body)] = server.requests
    assert (request.method, request.path) == ("POST", "/behind/proxy/api/v2/write")
    assert dict(request.query) == {"org": "a&b c", "bucket": "g/x", "precision": "ns"}
    assert request.headers["Authorization"] == "Token t0k3n"
    assert request.headers["Content-Encoding"] == "gzip"
    assert body == line.encode_lines(RECORDS)


@pytest.mark.parametrize(
    ("status", "body", "outcome", "said"),
    [
        (400, '{"code":"invalid","message":"unable to parse"}', Rejected, "400: unable to parse$"),
        (400, '{"error":"parsing failed","data":[]}', Rejected, "parsing failed"),
        (413, "", Rejected, "413$"),
        (422, '{"message":"partial write: field type conflict"}', Rejected, "conflict"),
        (400, '{"message":"unable to parse \'gpu,a=unsupported path\'"}', Rejected, "parse"),
        (400, "Bad Request", Unavailable, "an empty write gets this answer too"),
        (400, '{"message":"Please provide either orgID or org"}', Unavailable, "orgID"),
        (401, "bad token t0k3n", Unavailable, "bad token <secret> .check the credentials"),
        (403, "", Retry, "may not write"),
        (404, '{"message":"bucket not found"}', Unavailable, "bucket not found"),
        (429, "[]", Unavailable, "429"),
        (500, b"\xff\x00", Retry, "500"),
        (503, "x" * 100_000, Retry, r"503: x{297}\.\.\.$"),
        (200, "<html>Sign in</html>", Unavailable, "login page"),
        (302, "", Unavailable, "login page"),
    ],
    ids=range(15),
)
async def test_answers(server, status, body, outcome, said):
    server.answer = {"status": status, "body": body, "headers": {"Location": "/login"}}
    with pytest.raises(outcome, match=said) as raised:
        await server.sink.write(RECORDS)
    assert raised.type is outcome
    assert sum(bool(body) for _, body in server.requests) == 1


async def test_version_2_says_how_many_points_were_too_old(server):
    """The message has the form that InfluxDB 2.7.12 gives it."""
    said = (
        "failure writing points to database: partial write: dropped 1 points outside retention "
        "policy of duration 1h0m0s - oldest point gpu at 2025-12-25T04:00:00Z dropped because it "
        "violates a Retention Policy Lower Bound at 2025-12-25T04:00:01Z dropped=1 for database: "
        "5a1c for retention policy: autogen"
    )
    headers = {"X-Influxdb-Version": "v2.7.12"}
    server.answer = {"status": 422, "body": f'{{"message":"{said}"}}', "headers": headers}
    with pytest.raises(PartlyRejected) as raised:
        await server.sink.write(RECORDS[::-1])
    assert (list(raised.value.positions), len(server.requests)) == ([1], 1)


async def test_a_closed_port_is_no_fault_of_the_records():
    sink = InfluxDb(InfluxOptions(url=f"http://127.0.0.1:{free_port()}", bucket="b"))
    await sink.open()
    with pytest.raises(Unavailable, match="refused"):
        await sink.write(RECORDS)
    with pytest.raises(Unavailable, match="refused"):
        await sink.ping()
    await sink.close()


async def test_retry_after(server):
    for header, seconds in [
        ("30", 30),
        ("Fri, 01 Jan 2100 00:00:00 GMT", 4102444800 - time.time()),
        ("soon", 0),
    ]:
        server.answer = {"status": 429, "headers": {"Retry-After": header}}
        with pytest.raises(Retry) as raised:
            await server.sink.write(RECORDS)
        assert raised.value.after == pytest.approx(seconds, rel=1e-6)
