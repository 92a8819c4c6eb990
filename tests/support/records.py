from pathlib import Path

from gpustream.config import loader
from gpustream.formats import jsonl
from gpustream.records import Record

EPOCH_US = 1_766_635_200_000_000


def at(seconds):
    return EPOCH_US + round(seconds * 1_000_000)


def tags(gpu=0, host="n1", **more):
    return {"host": host, "entity": "gpu", "id": f"GPU-{gpu}", "index": str(gpu), **more}


def sample(seconds, gpu=0, host="n1", **values):
    return Record("sample", at(seconds), tags(gpu, host), values)


def alert(seconds, severity="critical", state="firing", **values):
    values = {"alert_id": "a1", "state": state, "message": "hot", **values}
    return Record("alert", at(seconds), tags(rule="hot", severity=severity), values)


def event(seconds, severity="warning"):
    return Record("event", at(seconds), tags(event="xid", severity=severity), {"count": 1})


def write_recording(path, records):
    path.write_bytes(jsonl.encode_lines(records))
    return path


def transform(yaml):
    """Built as from a pipeline file, behind a source whose fields are unknown."""
    source = f"{{type: replay, path: {__file__}}}"
    text = f"{{sources: [{source}], transforms: [{yaml}], sinks: [{{type: stdout}}]}}"
    [built] = loader.parse(text.encode(), Path("test.yaml")).transforms
    return built
