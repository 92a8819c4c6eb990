import codecs
from textwrap import dedent

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.config import loader
from gpustream.config.errors import BadPipeline

MINIMAL = "sources: [{type: simulated}]\nsinks: [{type: stdout}]\n"


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "node.yaml"
        path.write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
        return loader.load(path)

    return load


@pytest.fixture
def problems(load, tmp_path):
    def problems(text):
        with pytest.raises(BadPipeline) as raised:
            load(text)
        return str(raised.value).replace(f"{tmp_path}/", "")

    return problems


def with_one(role, component):
    parts = {"sources": "{type: simulated}", "sinks": "{type: stdout}", role: component}
    return "".join(f"{name}: [{text}]\n" for name, text in parts.items())


def test_defaults(load, monkeypatch):
    monkeypatch.setenv("NODE_NAME", "worker.example")
    pipeline = load(MINIMAL)
    assert (pipeline.name, pipeline.host, pipeline.tags) == ("node", "worker.example", {})
    assert pipeline.sources[0].options.name == "simulated"


def test_scalars_are_typed_by_the_option(load):
    pipeline = load("""
        host: 010
        tags: {country: no, when: 2026-01-01, none: ~, quoted: "null", 1: 1e3}
        sources:
          - {type: nvml, gpus: [0000:01:00.0, 1], fields: 155, interval: ~}
          - {type: simulated, seed: 010, values: {power_watts: 350}}
        sinks: [{type: file, path: out/a.jsonl, format: CSV, max_size: 1MiB}]
    """)
    nvml, simulated = (source.options for source in pipeline.sources)
    assert pipeline.host == "010"
    assert pipeline.tags == {"country": "no", "when": "2026-01-01", "quoted": "null", "1": "1e3"}
    assert (nvml.gpus, nvml.fields, nvml.interval) == (("0000:01:00.0", "1"), ("155",), 1.0)
    assert (simulated.seed, repr(simulated.pinned())) == (10, "{'power_watts': 350.0}")
    assert pipeline.sinks[0].sink.options.format == "csv"


def test_paths_are_relative_to_the_file(load, tmp_path):
    pipeline = load(with_one("sinks", "{type: file, path: out/a.jsonl}"))
    assert pipeline.sinks[0].sink.options.path == tmp_path / "out/a.jsonl"


def test_anchors_and_merge_keys(load):
    pipeline = load("""
        x-hot: &hot {field: temperature_celsius, above: 85, severity: info}
        x-slow: &slow {for: 1m, severity: critical}
        sources: [{type: simulated}]
        transforms:
          - type: threshold
            rules:
              - {name: a, above: 90, <<: *hot}
              - {<<: [*slow, *hot], name: b}
        sinks: [{type: stdout}]
    """)
    rules = pipeline.transforms[0].options.rules
    assert [(r.above, r.for_, r.severity) for r in rules] == [
        (90, None, "info"),
        (85, 60, "critical"),
    ]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: f"---\n{text}...\n".encode(),
        lambda text: f"---\n{text}---\n".encode(),
    ],
)
def test_files_as_editors_save_them(load, save):
    assert load(save("host: größe\n" + MINIMAL)).host == "größe"


def test_variables(load, tmp_path, monkeypatch):
    monkeypatch.setenv("NASTY", "x\nsinks: [] # ${OTHER}")
    monkeypatch.setenv("EMPTY", "")
    (tmp_path / "token").write_bytes(codecs.BOM_UTF8 + b"from a file\r\n")
    pipeline = load(
        "tags:\n  a: ${NASTY}\n  b: ${UNSET:-x}-${EMPTY:-y}\n  c: $${A} $5\n  d: ${file:token}\n"
        "  e: ${UNSET:-}\n" + MINIMAL
    )
    assert pipeline.tags == {
        "a": "x\nsinks: [] # ${OTHER}",
        "b": "x-y",
        "c": "${A} $5",
        "d": "from a file",
    }


def test_every_problem_is_listed_with_its_line_value_and_a_suggestion(problems):
    assert problems("""
        sources:
          - type: simulated
            interval: 3
            fields: [power_wats]
        transforms:
          - type: rat
          - type: threshold
            rules:
              - {name: hot, field: RDC_FI_GPU_TEMP, above: 85000, clear: 80500}
              - {name: full, field: DCGM_FI_DEV_FB_USED, above: 1024}
        sinks:
          - {type: stdout, formt: json, min_severity: warn}
          - type: kafka
            brokers: k:9092
    """).splitlines() == [
        "node.yaml:3: sources[0].interval: '3': a duration needs a unit, "
        "as in 100ms, 30s, 5m or 1h",
        "node.yaml:4: sources[0].fields[0]: 'power_wats': unknown field; "
        "did you mean 'power_watts'?",
        "node.yaml:6: transforms[0].type: 'rat': unknown type; did you mean 'rate'?",
        "node.yaml:9: transforms[1].rules[0].field: 'RDC_FI_GPU_TEMP': RDC counts this in "
        "thousandths of a degree, but records hold gpustream's unit; "
        "write field: temperature_celsius, above: 85, clear: 80.5",
        "node.yaml:10: transforms[1].rules[1].field: 'DCGM_FI_DEV_FB_USED': DCGM counts this in "
        "MiB, but records hold gpustream's unit; write field: memory_used_bytes, above: 1073741824",
        "node.yaml:12: sinks[0]: unknown key 'formt'; did you mean 'format'?",
        "node.yaml:12: sinks[0].min_severity: 'warn': not a choice; did you mean 'warning'?",
        "node.yaml:13: sinks[1].topic: is required, and is missing or empty",
    ]


def rule(text):
    return f"{{type: threshold, rules: [{{name: r, {text}}}]}}"


@pytest.mark.parametrize(
    ("role", "component", "said"),
    [
        ("sources", "", "needs at least one"),
        ("sources", "auto", "needs a `type:`"),
        ("sources", "{type: stdout}", "belongs under `sinks`"),
        ("sources", "{type: auto, interval: 1ms}", "at least 10ms"),
        ("sources", "{type: auto, gpus: [first]}", "GPU indexes, UUIDs and PCI"),
        ("sources", "{type: auto, fields: []}", "must not be empty"),
        ("sources", "{type: auto, fields: [energy_joules_rate]}", "a transform or `internal` adds"),
        ("sources", "{type: auto, fields: DCGM_FI_DEV_VIDEO_CLOCK}", "has none by this name"),
        ("sources", "{type: auto, fields: DCGM_FI_DEV_GPU_TMP}", "mean 'DCGM_FI_DEV_GPU_TEMP'"),
        ("sources", "{type: auto, interval: [1s]}", "expected a single value"),
        ("sources", "{type: simulated, faults: [{gpu: 8, xid: 79}]}", "0 to 7"),
        ("sources", "{type: simulated, values: {sm_clock_mhz: 1.5}}", "whole number"),
        ("sources", "{type: replay, path: absent.jsonl}", "No such file"),
        ("transforms", "{type: rate, fields: [power_watts]}", "use `derivative`"),
        ("transforms", "{type: filter}", "needs `keep`"),
        (
            "sinks",
            "{type: stdout, transforms: [&a {type: aggregate, every: 1s}, {<<: *a, name: b}]}",
            "aggregated already",
        ),
        ("transforms", "{type: aggregate}", "every: is required"),
        ("transforms", rule("field: power_instant_watts, above: 1"), "no source watches"),
        ("transforms", rule("field: energy_joules_rate, above: 1"), "no earlier transform"),
        ("transforms", rule("field: power_wats, above: 1"), "did you mean 'power_watts'"),
        ("transforms", rule("field: up"), "exactly one of"),
        ("transforms", rule("field: up, above: nan"), "expected a number"),
        ("transforms", rule("field: up, above: 1, clear: 2"), "higher than `above`"),
        ("transforms", rule("field: power_watts, bits: 1"), "holds a mask"),
        ("transforms", rule("field: power_watts, increase: 1, within: 1m"), "needs a counter"),
        ("transforms", rule("field: pcie_replays, increase: 1"), "needs `within`"),
        ("transforms", rule("field: up, below: 1}, {name: r, field: up, above: 1"), "this name"),
        (
            "transforms",
            "{type: filter, drop: {fields: up}}, " + rule("field: up, below: 1"),
            "keeps",
        ),
        ("sinks", "{type: stdout}, {type: stdout}", "its own `name`"),
        ("sinks", "{type: file, path: a}, {type: file, name: b, path: ./a}", "uses this file"),
        ("sinks", "{type: file, path: a, max_size: 100}", "size with a unit"),
        ("sinks", "{type: stdout, transforms: [{type: agregate}]}", "'aggregate'"),
        ("sinks", "{type: influxdb, url: 'influx:8086', bucket: b}", "expected a URL"),
        ("sinks", "{type: influxdb, url: 'http://i/api/v2/write', bucket: b}", "the API's path"),
        ("sinks", f"{{type: file, path: {__file__}/a/b}}", "is a file, not a folder"),
        ("sinks", "{type: influxdb, url: 'http://i'}", "either `bucket`"),
        ("sinks", "{type: influxdb, url: 'http://i', database: d, org: o}", "goes with `bucket`"),
        ("sinks", "{type: kafka, brokers: 'k:99999', topic: t}", "host:port"),
        ("sinks", "{type: kafka, brokers: k, topic: a b}", "a topic's name"),
        ("sinks", "{type: kafka, brokers: k, topic: {alerts: a}}", "did you mean 'alert'"),
        ("sinks", "{type: kafka, brokers: k, topic: {alert: a}, records: sample}", "needs a topic"),
        ("sinks", "{type: kafka, brokers: k, topic: t, tls: {ca: absent}}", "cannot be read"),
    ],
)
def test_bad_components(problems, role, component, said):
    [problem] = problems(with_one(role, component)).splitlines()
    assert said in problem


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("host: a\nhost: b\n", ":2: duplicate key 'host', first given on line 1"),
        ("tags: {host: x}\n", ":1: tags: 'host': gpustream sets this tag itself"),
        ("tags: {time: x}\n", "reserved"),
        ("host: ${UNSET}\n", ":1: host: the environment variable UNSET is not set"),
        ("host: ${UNSET\n", "expected ${NAME}"),
        ("host: ${file:/dev/zero}\n", "larger than 64 KiB"),
        ("tags: {a: ${X}}\n", "quote a variable"),
        ("tags:\n\ta: b\n", ":2: not valid YAML"),
        ("host: !!python/object/apply:os.system [id]\n", "!tags are not supported"),
        ("host: &a [*a]\n", "no finished &anchor"),
        ("```yaml\n", "remove Markdown's"),
        ("host:\xa0n1\n", "the line before has a no-break space"),
        ("host: a\n---\n", "second YAML document"),
        ("host: a\x07\n", ":1: YAML does not allow a control character"),
        ("transforms: {rate: {}}\n", "expected a list"),
        ("sink: []\n", "did you mean 'sinks'"),
        ("x-a: " + "[" * 40 + "]" * 40 + "\n", "nested more than 32 deep"),
        ("#" * 2**20 + "\n", "larger than 1 MiB"),
    ],
    ids=range(18),
)
def test_bad_files(problems, text, said):
    assert said in problems(text + MINIMAL)


def test_a_file_in_another_encoding(problems):
    assert ":3: it is not UTF-8" in problems((MINIMAL + "host: größe").encode("latin-1"))


@pytest.mark.parametrize("shape", ["[{}]", "{{<<: [{}]}}"])
def test_an_alias_bomb(problems, shape):
    levels = (f"x-{n}: &a{n} {shape.format(f'*a{n - 1},' * 9)}\n" for n in range(1, 30))
    assert "aliases expanded" in problems("x-0: &a0 {k: v}\n" + "".join(levels) + MINIMAL)


@pytest.mark.parametrize(
    "sink",
    [
        "{type: influxdb, url: 'http://u:hunter2@i', bucket: b}",
        "{type: influxdb, url: 'u:hunter2@i', bucket: b}",
        "{type: influxdb, url: 'http://i?p=hunter2', bucket: b}",
        "{type: influxdb, url: '${SECRET}', bucket: b}",
        "{type: influxdb, url: 'http://i', bucket: b, tokn: hunter2}",
        "{type: influxdb, url: 'http://i', bucket: b, token:hunter2}",
        "{type: influxdb, url: 'http://i', bucket: b, token=hunter2}",
        "{type: influxdb, url: 'http://i', bucket: b, token hunter2}",
        "{type: influxdb, url: 'http://i', bucket: b, token: a,hunter2}",
        "{type: influxdb, url: 'http://i', bucket: b, token: hunter2é}",
        "{type: influxdb, url: 'http://i', database: d, token: hunter2}",
        "{type: influxdb, url: 'http://i', bucket: b, token: *hunter2}",
        "{type: influxdb, url: 'http://i', bucket: b, token: !hunter2 }",
        "{type: influxdb, url: 'http://i', bucket: b, token: 'hunter2}",
        "{type: kafka, brokers: k, topic: t, sasl: 'user:hunter2'}",
        "{type: kafka, brokers: k, topic: t, tls: {cert: '-----BEGIN KEY----- hunter2'}}",
    ],
)
def test_no_secret_is_printed(problems, monkeypatch, sink):
    monkeypatch.setenv("SECRET", "hunter2")
    assert "hunter2" not in problems(with_one("sinks", sink))


def test_warnings_leave_a_pipeline_valid(load):
    sink = "{type: kafka, brokers: k, topic: {sample: s}}"
    [warning] = load(with_one("sinks", sink)).warnings
    assert "warning: sinks[0].topic: alerts have no topic" in warning


@pytest.mark.parametrize(
    ("transforms", "said"),
    [
        ("{type: aggregate, every: 1m}, {type: rate}", "put this before `aggregate`"),
        ("{type: filter, keep: {tags: {vendr: amd}}}", "did you mean 'vendor'"),
        ("{type: filter, drop: {tags: {clustr: a, cluster: b}}}", "did you mean 'cluster'"),
    ],
)
def test_likely_mistakes_get_a_warning(load, transforms, said):
    [warning] = load("tags: {cluster: a}\n" + with_one("transforms", transforms)).warnings
    assert said in warning


WHOLE = """\
host: n1
tags: {a: b}
sources:
  - {type: simulated, gpus: [0], values: {power_watts: 1}, faults: [{at: 1s, lost: 2s}]}
transforms:
  - {type: threshold, rules: [{name: r, field: up, below: 1, for: 1s}]}
  - {type: filter, keep: {tags: {a: [b]}, fields: [up]}}
sinks:
  - {type: kafka, brokers: [k], topic: {default: t}, tls: true, buffer: {max_size: 1MiB}}
  - {type: influxdb, url: "http://i", database: d, transforms: [{type: rate}]}
"""
SCRAPS = [*"[]{}:,&*!-#\n \"'0\t", "~", "${", "[]", "{}", "<<: ", "1e999", "type: ", "\\ud800"]


@given(st.lists(st.tuples(st.integers(0, len(WHOLE)), st.integers(0, 9), st.sampled_from(SCRAPS))))
def test_any_damage_gives_a_pipeline_or_a_list_of_problems(tmp_path_factory, edits):
    text = WHOLE
    for position, length, scrap in edits[:3]:
        text = text[:position] + scrap + text[position + length :]
    try:
        assert loader.parse(text.encode(), tmp_path_factory.getbasetemp() / "p.yaml").sources
    except BadPipeline as error:
        assert any(problem.fatal for problem in error.problems)


PAGER = "sinks: [{type: webhook, url: 'http://127.0.0.1:1/'}]\n"


@pytest.mark.parametrize(
    ("rest", "is_warned"),
    [
        ("sources: [{type: auto}]", True),
        ("sources: [{type: auto}]\ntransforms: [{type: rate}]", True),
        ("sources: [{type: auto}]\ntransforms: [{type: health}]", False),
        ("sources: [{type: kafka, brokers: ['127.0.0.1:1'], topic: t, group: g}]", False),
    ],
)
def test_a_pager_that_no_rule_feeds_is_warned_of(load, rest, is_warned):
    assert any("add `health`" in line for line in load(PAGER + rest).warnings) == is_warned


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("sources: [{type: auto}]\nsinks: [{type: slack}]", "`format: slack`"),
        ("sources:\n  - type: auto\n  interval: 1s\n", "check the indentation"),
        (
            PAGER + "sources: [{type: auto}]\n"
            "transforms: [{type: threshold, rules: [{name: a, field: uptime_seconds, above: 0}]}]",
            "add `- type: internal`",
        ),
    ],
)
def test_a_common_mistake_gets_advice(load, text, advice):
    with pytest.raises(BadPipeline, match=advice):
        load(text)
