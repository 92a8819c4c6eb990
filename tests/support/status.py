"""What a running agent says of itself."""

from gpustream.cli.client import Client
from gpustream.errors import GpustreamError

_BOOKS = ("written", "queued", "dropped", "rejected")


def figures(socket=None):
    """By component; empty while no agent answers. Every sink's books must balance."""
    try:
        samples = Client(socket).ask("/v1/status")["samples"]
    except GpustreamError:
        return {}
    for values in (sample["values"] for sample in samples if sample["tags"]["role"] == "sink"):
        assert values["records_in"] == sum(values[f"records_{book}"] for book in _BOOKS), values
    return {sample["tags"]["id"]: sample["values"] for sample in samples}
