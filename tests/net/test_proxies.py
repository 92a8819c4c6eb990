"""Every HTTP client through a real proxy, and which servers the variables apply to."""

import contextlib
import json
import socket
import ssl

import pytest
import trustme
from aiohttp import web
from yarl import URL

from gpustream.config import loader
from gpustream.config.errors import BadPipeline
from gpustream.errors import GpustreamError
from gpustream.net import proxies
from gpustream.sinks.base import Retry
from tests.support.proxy import Tinyproxy
from tests.support.records import alert
from tests.support.servers import free_port

ADDRESSES = {"influx.corp.test": "10.1.2.3", "public.test": "8.8.8.8"}
CLIENTS = ("webhook", "alertmanager", "influxdb 1", "influxdb 2", "kubernetes", "prometheus")


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """No name is really looked up, and this machine's own variables do not count."""
    real, known = socket.getaddrinfo, dict(ADDRESSES)

    def look_up(host, port, *arguments, **options):
        host = host.decode() if isinstance(host, bytes) else host
        if host != "127.0.0.1" and host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(known.get(host, host), port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(proxies, "_private_names", set())
    monkeypatch.setattr(proxies, "_logged", set())
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return known


@contextlib.asynccontextmanager
async def server(tls=None):
    """Answers as each service does when all is well. Yields its URL and the requests."""
    requests = []

    async def answer(request):
        await request.read()
        requests.append(request)
        if request.path.endswith("/write"):
            return web.Response(status=204)
        return web.json_response({"metadata": {}, "data": {"result": []}})

    runner, port = web.ServerRunner(web.Server(answer)), free_port()
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
    try:
        yield f"http{'s' if tls else ''}://127.0.0.1:{port}", requests
    finally:
        await runner.cleanup()


def certified(tmp_path, authority=None):
    authority = authority or trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context, str(ca)


def load(tmp_path, sources=({"type": "simulated"},), sinks=({"type": "stdout"},)):
    return loader.parse(json.dumps({"sources": sources, "sinks": sinks}).encode(), tmp_path / "p")


async def use(client, tmp_path, url, ca=None, strict=None, **options):
    """Make one request as this client."""
    tls = {"tls": {"ca": ca, "strict": strict}} if ca else {}
    own = {"type": client.split()[0], "url": url, **tls, **options}
    if client == "prometheus":
        [source] = load(tmp_path, sources=[own | {"since": "1s"}]).sources
        await source.open(None)
        try:
            await source.read()
        finally:
            await source.close()
    elif client == "kubernetes":
        kubeconfig = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "k"}}],
            "clusters": [
                {"name": "k", "cluster": {"server": url, "certificate-authority": ca or ""}}
            ],
        }
        (tmp_path / "kube").write_text(json.dumps(kubeconfig))
        own = {"type": client, "kubeconfig": "kube", "strict_tls": strict, **options}
        await load(tmp_path, sinks=[own]).sinks[0].sink.probe("n1")
    else:
        own |= {"influxdb 1": {"database": "d"}, "influxdb 2": {"bucket": "b"}}.get(client, {})
        sink = load(tmp_path, sinks=[own]).sinks[0].sink
        await sink.open()
        try:
            await sink.write([alert(0)])
        finally:
            await sink.close()


@pytest.mark.parametrize("is_secure", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
async def test_each_client_goes_through_its_proxy(client, is_secure, tmp_path):
    tls, ca = certified(tmp_path) if is_secure else (None, None)
    with Tinyproxy(tmp_path, "BasicAuth ann pr0xy-pass") as proxy:
        async with server(tls) as (url, requests):
            await use(client, tmp_path, url, ca, proxy=f"ann:pr0xy-pass@127.0.0.1:{proxy.port}")
        [(method, target)] = proxy.requests()
    assert (method == "CONNECT") == is_secure
    assert url.partition("//")[2] in target
    assert [request.headers.get("Proxy-Authorization") for request in requests] == [None]


@pytest.mark.parametrize("client", CLIENTS)
async def test_the_variable_takes_each_client_outside(client, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    async with server() as (url, requests):
        # The proxy hands this name to the server, so that it need not look it up.
        with Tinyproxy(tmp_path, f'Upstream http {url.partition("//")[2]} "far.test"') as proxy:
            monkeypatch.setenv("HTTP_PROXY", proxy.url)
            await use(client, tmp_path, "http://far.test")
            await use(client, tmp_path, url)
            assert len(proxy.requests()) == 1, "loopback is reached directly"
    assert [request.host for request in requests] == ["far.test", url.partition("//")[2]]
    assert f"far.test is reached through HTTP_PROXY, 127.0.0.1:{proxy.port}" in caplog.text


async def test_a_proxy_is_not_told_the_servers_credentials(tmp_path):
    async with server() as (proxy, requests):
        with pytest.raises(Retry):
            await use("webhook", tmp_path, "https://far.test/s3cret", proxy=proxy, token="s3cret")
    [connect] = requests
    assert connect.method == "CONNECT"
    assert "s3cret" not in f"{connect.raw_path} {connect.headers}"


async def test_netrc_is_not_read(tmp_path, monkeypatch):
    (netrc := tmp_path / ".netrc").write_text("default login ann password s3cret\n")
    netrc.chmod(0o600)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NETRC", str(netrc))
    async with server() as (proxy, requests):
        monkeypatch.setenv("http_proxy", proxy)
        await use("webhook", tmp_path, "http://far.test")
    assert not [name for name in requests[0].headers if "authorization" in name.lower()]


async def test_a_failing_proxy_is_named_without_its_password(tmp_path):
    url = f"https://127.0.0.1:{free_port()}"
    with Tinyproxy(tmp_path, "BasicAuth ann right") as proxy:
        address = f"http://ann:wr0ng-one@127.0.0.1:{proxy.port}"
        with pytest.raises(Retry, match="the proxy answers HTTP 40") as refused:
            await use("webhook", tmp_path, url, proxy=address)
    with pytest.raises(Retry, match=f"the proxy 127.0.0.1:{proxy.port}: Connection ref") as away:
        await use("webhook", tmp_path, url, proxy=address)
    assert "wr0ng" not in f"{refused.value} {away.value}"


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_proxied"),
    [
        ("https://far.test", "", True),
        ("https://public.test", "", True),
        ("https://8.8.8.8", "10.0.0.0/8, far.test", True),
        ("https://afar.test", "far.test", True),
        ("https://far.test", "far.test:8443", True),
        ("http://far.test", "", False),  # Only HTTPS_PROXY is set.
        ("https://localhost:8086", "", False),
        ("https://[::1]", "", False),
        ("https://influx:8086", "", False),
        ("https://influx.monitoring.svc", "", False),
        ("https://influx.monitoring.svc.cluster.local.", "", False),
        ("https://influx.corp.test", "", False),
        ("https://192.168.1.9", "", False),
        ("https://100.64.0.1", "", False),
        ("https://far.test", "*", False),
        ("https://a.far.test", "x, .FAR.test", False),
        ("https://a.far.test", "*.far.test", False),
        ("https://far.test:8443", "far.test:8443", False),
        ("https://8.8.8.8", "8.8.0.0/16", False),
        ("https://[2001:4860::1]", "2001:4860::/32", False),
    ],
)
async def test_which_servers_the_variables_apply_to(url, no_proxy, is_proxied, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "proxy:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    chosen = await proxies.ProxyChooser(None).choose(URL(url))
    assert chosen == (URL("http://proxy:3128") if is_proxied else None)


async def test_an_inside_server_stays_direct_while_dns_is_down(names, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://proxy:3128")
    assert await proxies.ProxyChooser(None).choose(URL("http://influx.corp.test")) is None
    names.clear()
    assert await proxies.ProxyChooser(None).choose(URL("http://influx.corp.test")) is None


async def test_none_and_a_socks_variable_connect_directly(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(Retry, match="Name or service not known"):
        await use("webhook", tmp_path, "http://far.test", proxy="none")
    monkeypatch.setenv("HTTP_PROXY", "socks5://ann:s3cret@proxy:1080")
    with pytest.raises(Retry, match="Name or service not known"):
        await use("webhook", tmp_path, "http://far.test")
    assert caplog.messages == ["HTTP_PROXY is no HTTP proxy, so far.test is tried directly"]


def test_a_bad_proxy_is_an_error_that_does_not_quote_it(tmp_path):
    sink = {"type": "webhook", "url": "http://h", "proxy": "http://ann:s3c/ret@proxy:3128"}
    with pytest.raises(BadPipeline, match="proxy: expected an HTTP proxy") as caught:
        load(tmp_path, sinks=[sink])
    assert "s3c" not in str(caught.value)


def old_authority():
    """Return one like an older EKS cluster's, whose certificate has no key usage extension."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization

    usual = trustme.CA()
    key = serialization.load_pem_private_key(usual.private_key_pem.bytes(), None)
    whole = x509.load_pem_x509_certificate(usual.cert_pem.bytes())
    extensions = [one for one in whole.extensions if not isinstance(one.value, x509.KeyUsage)]
    dates = whole.not_valid_before_utc, whole.not_valid_after_utc
    builder = x509.CertificateBuilder(
        whole.issuer, whole.subject, key.public_key(), 1, *dates, extensions
    )
    pem = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    return trustme.CA.from_pem(pem, usual.private_key_pem.bytes())


@pytest.mark.parametrize("client", ["webhook", "influxdb 2", "kubernetes", "prometheus"])
async def test_the_strict_certificate_checks_are_named_and_can_be_left_out(client, tmp_path):
    tls, ca = certified(tmp_path, old_authority())
    setting = "strict_tls: false" if client == "kubernetes" else "strict: false"
    async with server(tls) as (url, requests):
        with pytest.raises(GpustreamError, match=f"key usage.*strict X.509 checks.*`{setting}`"):
            await use(client, tmp_path, url, ca, strict=True)
        await use(client, tmp_path, url, ca, strict=False)
        certified(tmp_path)  # Now the file holds another authority.
        with pytest.raises(GpustreamError, match="certificate verify failed") as stranger:
            await use(client, tmp_path, url, ca, strict=False)
    assert "strict" not in str(stranger.value)
    assert len(requests) == 1
