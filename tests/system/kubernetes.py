"""A real kube-apiserver with its etcd, on loopback."""

import json
import ssl
import urllib.request

import trustme

from tests.support.prerequisites import kubernetes_program
from tests.support.servers import Server, fetch, free_port

ADMIN = "admin-token"


class Etcd(Server):
    def command(self):
        peer = f"http://127.0.0.1:{free_port()}"
        return [
            kubernetes_program("etcd"),
            *(f"--{kind}-client-urls={self.url}" for kind in ("listen", "advertise")),
            *(f"--{kind}-peer-urls={peer}" for kind in ("listen", "initial-advertise")),
            f"--initial-cluster=default={peer}",
        ]

    def answers(self):
        return b"true" in fetch(self.url + "/health")


class ApiServer(Server):
    def __init__(self, folder, etcd):
        super().__init__(folder)
        self.url, self.authority, self._etcd = f"https://127.0.0.1:{self.port}", trustme.CA(), etcd
        self.authority.cert_pem.write_to_path(folder / "ca.crt")
        own = self.authority.issue_cert("127.0.0.1")
        own.private_key_pem.write_to_path(folder / "key")
        own.cert_chain_pems[0].write_to_path(folder / "cert")
        (folder / "tokens").write_text(f"{ADMIN},admin,1,system:masters\n")

    def command(self):
        return [
            kubernetes_program("kube-apiserver"),
            *(f"--etcd-servers={self._etcd.url}", f"--secure-port={self.port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
            *("--tls-cert-file=cert", "--tls-private-key-file=key", "--client-ca-file=ca.crt"),
            *("--token-auth-file=tokens", "--authorization-mode=RBAC", "--allow-privileged"),
            *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
            f"--service-account-issuer={self.url}",
        ]

    def answers(self):
        return self.ask("GET", "/readyz") == "ok" and self.ask("GET", "/api/v1/namespaces/default")

    def ask(self, method, path, content=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {ADMIN}", "Content-Type": kind}
        data = content and json.dumps(content).encode()
        tls = urllib.request.HTTPSHandler(
            context=ssl.create_default_context(cafile=self.folder / "ca.crt")
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
        with opener.open(
            urllib.request.Request(self.url + path, data, headers, method=method)
        ) as answer:
            text = answer.read().decode()
        return json.loads(text) if text.startswith("{") else text


def write_token_kubeconfig(folder, api, token):
    """Write `kubeconfig` in a folder that already has the server's `ca.crt`."""
    kubeconfig = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
        "clusters": [
            {"name": "k", "cluster": {"server": api.url, "certificate-authority": "ca.crt"}}
        ],
        "users": [{"name": "u", "user": {"token": token}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
