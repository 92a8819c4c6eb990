"""Checks the example pipelines, and the manual's examples, options and links, against the product.

tests/guides goes further for the guides, and runs their commands.
"""

import contextlib
import dataclasses
import re
import shlex
import subprocess
import sys

import click
import pytest
import yaml

from gpustream.cli.main import main
from gpustream.config import loader, registry
from gpustream.config.schema import descriptions
from gpustream.formats import jsonl
from tests.support import reference
from tests.support.agent import gpustream
from tests.support.prerequisites import ROOT
from tests.support.records import sample, write_recording

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(language, pages=PAGES):
    """Return a test parameter for each code block in this language."""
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
    monkeypatch.setenv("SLACK_WEBHOOK", "https://hooks.slack.com/services/T0/B0/secret")
    monkeypatch.setenv("API_TOKEN", "token")
    monkeypatch.setenv("PAGERDUTY_KEY", "key")
    monkeypatch.setenv("GPUSTREAM_AGENT_TOKEN", "for-agents")
    monkeypatch.setenv("GPUSTREAM_TOKEN", "for-people")
    monkeypatch.setenv("KAFKA_PASSWORD", "password")


@pytest.mark.parametrize(
    "path",
    [*sorted(ROOT.glob("pipelines/*.yaml")), *sorted(ROOT.glob("deploy/systemd/*.yaml"))],
    ids=lambda path: path.stem,
)
def test_an_example_pipeline_is_valid(path):
    done = gpustream("validate", path)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("text", blocks("yaml"))
def test_a_pipeline_in_the_manual_is_valid(text, tmp_path):
    if of_chart := yaml.safe_load(text).get("pipeline"):  # These are values for the Helm chart.
        text = yaml.safe_dump(of_chart)
    for role, default in (("sources", "auto"), ("sinks", "stdout")):
        if role not in yaml.safe_load(text):
            text += f"{role}: [{{type: {default}}}]\n"
    if "transforms" not in yaml.safe_load(text) and text.startswith("sinks:"):
        text += "transforms: [{type: health}]\n"
    assert loader.parse(text.encode(), tmp_path / "example.yaml").warnings == []


def commands():
    """Yield each `gpustream` command in a shell block or in backticks, up to a pipe or comment."""
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        shell = "\n".join(re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S))
        found = re.findall(r"(?:^|(?<!-n) |bin/|\()gpustream ([a-z][^|#>&;)\n]*)", shell, re.M)
        found += re.findall(r"`gpustream ([a-z][^`|]*)`", text)
        for line in dict.fromkeys(found):
            yield pytest.param(line, id=f"{page.stem}: {line.strip()}")


@pytest.mark.parametrize("line", list(commands()))
def test_a_command_in_the_manual_has_its_flags(line):
    words, command = shlex.split(re.sub(r"[\[\]]", "", line)), main
    while isinstance(command, click.Group) and words:
        command = command.get_command(click.Context(command), words.pop(0))
    with contextlib.suppress(click.MissingParameter):
        try:
            # Click keeps a command's first help option, which would lack -h without these settings.
            command.make_context("gpustream", words, **main.context_settings)
        except click.BadParameter as error:  # A word in capitals stands for a value.
            if not re.search(r"'[A-Z]+'", error.message):
                raise


@pytest.mark.parametrize("text", blocks("json"))
def test_a_record_in_the_manual_is_as_gpustream_writes_it(text):
    assert jsonl.encode_lines([jsonl.decode(text.encode())]).decode() == text


@pytest.mark.parametrize("text", blocks("python", [ROOT / "docs/reference/library.md"]))
def test_the_librarys_example_runs(text):
    done = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert {line.split()[0] for line in done.stdout.splitlines()} == {"0", "1"}


@pytest.mark.parametrize(
    "name", ["reference/components.md", "reference/fields.md", "record.schema.json"]
)
def test_a_generated_file_is_current(name):
    path = ROOT / "docs" / name
    assert path.read_text(encoding="utf-8") == reference.files()[path], "run `make docs`"


def test_every_option_has_a_description():
    # These are all the options, since the reference cannot be generated if a class has no section.
    lacking = [
        f"{kind.__module__}.{kind.__name__}.{field.name}"
        for chapter in reference.chapters().values()
        for kind in chapter
        for field in dataclasses.fields(kind)
        if not descriptions(kind).get(field.name)
    ]
    assert lacking == []


@pytest.mark.parametrize("role", registry.BUILT_IN)
def test_every_component_has_a_section_in_its_page(role):
    headings = re.findall(r"^## (.*)", (ROOT / f"docs/reference/{role}.md").read_text(), re.M)
    assert set(registry.BUILT_IN[role]) - set(re.findall(r"`(\w+)`", " ".join(headings))) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in map(reference.anchor, headings)


def test_the_readme_lists_every_page_of_the_manual():
    listed = re.findall(r"\]\((docs/[^)#]*)\)", (ROOT / "README.md").read_text())
    assert set(ROOT.glob("docs/**/*.md")) - {ROOT / path for path in listed} == set()
