"""The example pipelines, and the manual's examples, options and links, against the product."""

import dataclasses
import re
import subprocess
import sys
from typing import get_args, get_type_hints

import pytest
import yaml

from gpustream.formats import jsonl
from gpustream.options import Options
from gpustream.pipeline import config, registry
from tests.support.agent import gpustream
from tests.support.prerequisites import ROOT
from tests.support.records import sample, write_recording

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, pages=PAGES):
    return [
        pytest.param(text, id=page.stem)
        for page in pages
        for text in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    ]


@pytest.fixture(autouse=True)
def _what_the_examples_need(tmp_path, monkeypatch):
    recording = write_recording(tmp_path / "recording.jsonl", [sample(0, up=1)])
    monkeypatch.setenv("RECORDING", str(recording))
    monkeypatch.setenv("INFLUX_TOKEN", "token")
    monkeypatch.setenv("KAFKA_PASSWORD", "password")


@pytest.mark.parametrize("path", sorted(ROOT.glob("pipelines/*.yaml")), ids=lambda path: path.stem)
def test_an_example_pipeline_is_valid(path):
    done = gpustream("validate", path)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("text", blocks("yaml"))
def test_a_pipeline_in_the_manual_is_valid(text, tmp_path):
    for role, default in (("sources", "auto"), ("sinks", "stdout")):
        if role not in yaml.safe_load(text):
            text += f"{role}: [{{type: {default}}}]\n"
    assert config.parse(text.encode(), tmp_path / "example.yaml").warnings == []


@pytest.mark.parametrize("text", blocks("json"))
def test_a_record_in_the_manual_is_as_gpustream_writes_it(text):
    assert jsonl.encode_lines([jsonl.decode(text.encode())]).decode() == text


@pytest.mark.parametrize("text", blocks("python", [ROOT / "docs/library.md"]))
def test_the_librarys_example_runs(text):
    done = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert {line.split()[0] for line in done.stdout.splitlines()} == {"0", "1"}


def keys(annotation):
    """Of every options class in the annotation, however deep."""
    if isinstance(annotation, type) and issubclass(annotation, Options):
        hints = get_type_hints(annotation)
        for field in dataclasses.fields(annotation):
            yield field.name.removesuffix("_")
            yield from keys(hints[field.name])
    for argument in get_args(annotation):
        yield from keys(argument)


@pytest.mark.parametrize("role", registry.BUILT_IN)
def test_every_component_and_option_is_in_the_manual(role):
    names = set(registry.BUILT_IN[role])
    for name in registry.BUILT_IN[role]:
        names.update(keys(registry.options_class(registry.find(role, name))))
    page = (ROOT / f"docs/{role}.md").read_text()
    # `type` and `name` are common to all, and on the page about pipeline files.
    assert names - {"type", "name", *re.findall(r"`(\w+)[`:]", page)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
