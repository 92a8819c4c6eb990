"""Every command, flag and pipeline option of the first release is still there.

More may be added, and any description may be reworded.
"""

import json
import re

import pytest
from click.testing import CliRunner

from gpustream.cli.main import main
from tests.compatibility.released import read_text
from tests.support.agent import gpustream

HELP_PAGES = {
    re.match(r"Usage: (.*?) \[OPTIONS\]", page)[1]: page
    for page in re.split(r"^(?=Usage: )", read_text("interface/help.txt"), flags=re.M)[1:]
}


def flag_facts(page):
    """Return what a help page promises of each flag, apart from its description."""
    section = page.partition("\nOptions:\n")[2].partition("\n\n")[0]
    facts = set()
    for entry in re.split(r"^  (?=-)", section, flags=re.M)[1:]:
        flags, value = re.match(r"(-[\w-]+(?:(?:, | / )-[\w-]+)*)(?: (\S+))?", entry).groups()
        promises = ["takes a value" if value else "takes no value"]
        if value and "|" in value:
            promises += [f"accepts {choice}" for choice in value.strip("[]").split("|")]
        promises += re.findall(r"env var: \w+", entry)
        # A default of several words is a description.
        promises += re.findall(r"default: [^\s;\]]+(?=[;\]])", entry)
        facts |= {(flag, promise) for flag in re.split(", | / ", flags) for promise in promises}
    return facts


def arguments(page):
    return page.splitlines()[0].partition("[OPTIONS]")[2].split()


@pytest.mark.parametrize("command", HELP_PAGES)
def test_a_command_keeps_its_flags_and_arguments(command):
    words = [*command.split()[1:], "--help"]
    # The fixture was written as wide as this, so that no name is split between two lines.
    result = CliRunner().invoke(main, words, terminal_width=400, max_content_width=400)
    assert result.exit_code == 0, result.output
    released, today = HELP_PAGES[command], result.output
    assert ("--help", "takes no value") in flag_facts(released)
    assert flag_facts(released) - flag_facts(today) == set()

    before, now = arguments(released), arguments(today)
    assert len(now) >= len(before)
    assert all(added.startswith("[") for added in now[len(before) :]), "a new one must be optional"
    for old, new in zip(before, now, strict=False):
        assert new.startswith("[") or not old.startswith("["), "it was optional"
        assert new.endswith("...") or not old.endswith("..."), "it could be repeated"
        choices = set(re.findall("[a-z]+", old))
        assert choices <= set(re.findall("[a-z]+", new))


def schema_facts(schema, root, path="", references=()):
    """Yield each place in a pipeline file, with the types and choices that it accepts."""
    if (reference := schema.get("$ref")) and reference not in references:
        target = root["definitions"][reference.rpartition("/")[2]]
        yield from schema_facts(target, root, path, (*references, reference))
    yield path, "exists", ""
    types = schema.get("type", [])
    yield from ((path, "type", name) for name in ([types] if isinstance(types, str) else types))
    choices = [schema["const"]] if "const" in schema else schema.get("enum", [])
    yield from ((path, "choice", json.dumps(choice)) for choice in choices)
    yield from ((f"{path}.{key}", "required", "") for key in schema.get("required", []))

    children = [(path, one) for one in (*schema.get("anyOf", []), *schema.get("allOf", []))]
    for keyword in ("properties", "patternProperties"):
        children += [(f"{path}.{key}", one) for key, one in schema.get(keyword, {}).items()]
    children += [(f"{path}[]", schema.get(key)) for key in ("items", "additionalProperties")]
    if "if" in schema:
        children.append((f"{path}<{schema['if']['properties']['type']['const']}>", schema["then"]))
    for child_path, child in children:
        if isinstance(child, dict):
            yield from schema_facts(child, root, child_path, references)


def test_the_pipeline_schema_accepts_all_that_it_did():
    old_schema = json.loads(read_text("interface/pipeline.schema.json"))
    new_schema = json.loads(gpustream("schema").stdout)
    released, today = (set(schema_facts(one, one)) for one in (old_schema, new_schema))
    assert (".sinks[]<kafka>.compression", "choice", '"zstd"') in released
    assert {fact for fact in released - today if fact[1] != "required"} == set()

    places = {path for path, _, _ in released}
    newly_required = {path for path, fact, _ in today - released if fact == "required"}
    assert {path for path in newly_required if path.rpartition(".")[0] in places} == set()
