"""The kubelet's answer, which is compared with what protobuf's own library makes of it."""

from google.protobuf.message import DecodeError

from gpustream.sources.jobs import pod_resources
from tests.standins import kubelet

GRANT = ("team-a", "train-0", "worker", "nvidia.com/gpu", "GPU-0b5d1c2e")


def seeds():
    yield kubelet.encode([GRANT])
    yield kubelet.encode([GRANT, ("b", "é", "", "amd.com/gpu", "0000:1a:00.0"), GRANT])


def check(data):
    try:
        found = list(pod_resources.grants(data))
    except ValueError:
        found = None
    try:
        expected = kubelet.decode(data)
    except DecodeError:
        return
    # Proto3 has no groups, so gpustream may refuse them, while the library passes over them.
    may_have_a_group = any(byte & 7 == 3 for byte in data)
    if found is not None or not may_have_a_group:
        assert found == [tuple(map(as_text, grant)) for grant in expected]


def as_text(value):
    """The library gives bytes for a string that is not UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
