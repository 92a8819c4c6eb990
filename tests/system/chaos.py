"""`python -m tests.system.chaos`: a seeded round of faults, and then the audit of what arrived."""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

from tests.standins.nvml import uuid
from tests.system.faults import Faults
from tests.system.rig import GPUS, SERVERS, SINKS, Rig

# A stop waits 5 s for a sink that is down, and a start and a hung GPU take seconds too.
_LONGEST_GAP_US = 20 * 10**6
_MOST_FAULTS_A_SEED = 250


def identity(record):
    tags = record["tags"]
    names = (tags.get(tag) for tag in ("id", "event", "rule", "code"))
    return record["kind"], record["time_us"], *names


def run(folder, count, seed, say=print):
    dice = random.Random(seed)
    # In shuffled rounds, so that a short run has every kind too.
    rounds = -(-count // len(Faults.KINDS))
    kinds = [k for _ in range(rounds) for k in dice.sample(Faults.KINDS, len(Faults.KINDS))][:count]
    with Rig(folder) as rig:
        rig.set_up()
        faults, started = Faults(rig, dice), time.monotonic()
        for number, kind in enumerate(kinds, start=1):
            say(f"{time.monotonic() - started:5.0f} s  {number:3}  {kind}")
            faults.inject(kind)
        books = _settle(rig, faults)
        say(f"{count} faults: {dict(Counter(kinds))}")
        say("the full disk was " + ("a real one" if rig.disk.is_real else "a limit on file size"))
        audit(rig, faults, books, say)


def _settle(rig, faults):
    faults.heal()
    rig.wait_for(lambda: not rig.ask("/v1/alerts")["blind"] and not faults.clear_alerts())
    assert {r["tags"]["id"] for r in rig.shown if r["kind"] == "sample"} == set(
        map(uuid, range(GPUS))
    )
    rig.ask("/v1/release", {"seconds": 600})  # so that the queues can run dry

    def drained():
        books = rig.figures()
        is_empty = not any(books[name]["records_queued"] for name in SINKS)
        # Damage is found, and announced, only as the backlog is read.
        time.sleep(1.5 * is_empty)
        return is_empty and not faults.clear_alerts() and books

    books = rig.wait_for(drained)
    rig.end(signal.SIGTERM)
    assert not [line for line in rig.log if "Traceback" in line]
    return books


def _is_late(key, rig):
    """Whether it is of the last second before a kill."""
    return any(0 <= kill - rig.true_time_us(key[1]) <= 10**6 for kill in rig.kills_us)


def _times_of(gpu, keys, rig):
    return [rig.true_time_us(key[1]) for key in keys if key[0] == "sample" and key[2] == gpu]


def _facts(records):
    """InfluxDB's rows have their values among the tags."""
    return [{**r["tags"], **r.get("values", {})} for r in records if r["kind"] != "sample"]


def _compare_values(held, shown, rig):
    for record in held:
        if (original := shown.get(key := identity(record))) is None:
            # Stdout's own queue is in memory, and a kill can come before it has printed.
            assert _is_late(key, rig), f"the agent never printed {record}"
        elif "values" in record:
            assert record == original
        else:
            assert record["tags"].items() >= (original["tags"] | original["values"]).items()


def audit(rig, faults, books, say):
    held = {name: rig.held_by(name) for name in SINKS}
    produced = {identity(r): r for r in (*held["influxdb"], *held["kafka"], *rig.shown)}
    shown = {identity(record): record for record in rig.shown}
    for name in SERVERS:
        own, figures = set(map(identity, held[name])), books[name]
        missing = produced.keys() - own
        late = {key for key in missing if key[0] == "sample" and _is_late(key, rig)}
        destroyed = (missing - late) & set(map(identity, faults.destroyed[name]))
        say(
            f"{name}: holds {len(own):,} of {len(produced):,} records; {len(late):,} were of the "
            f"second before one of {len(rig.kills_us)} kills, and {len(destroyed):,} in damaged "
            f"files ({figures['records_dropped']:,} counted); {len(held[name]) - len(own):,} twice"
        )
        unexplained = missing - late - destroyed
        assert not unexplained, (
            name,
            sorted(unexplained, key=str)[:9],
        )
        assert len(destroyed) <= figures["records_damaged"] <= figures["records_dropped"]
        assert figures["records_dropped"] <= len(faults.destroyed[name]), figures
        assert figures["records_rejected"] == 0
        # What was written in the last moments before a kill is not in the books.
        unsaved = sum(_is_late(key, rig) for key in produced)
        assert len(own) - unsaved <= figures["records_written"] <= len(own) + len(late) + unsaved
        assert abs(figures["records_in"] - len(produced)) <= unsaved, figures
        assert len(held[name]) <= 1.5 * len(own), "too many repeats"
        _compare_values(held[name], shown, rig)

    for gpu in map(uuid, range(GPUS)):
        times = _times_of(gpu, dict.fromkeys(map(identity, held["kafka"])), rig)
        assert times == sorted(times), "out of order"
        gaps = (b - a for a, b in pairwise(sorted(_times_of(gpu, produced, rig))))
        assert max(gaps) < _LONGEST_GAP_US, "sampling stood still"
    facts = _facts(produced.values())
    pids = Counter(fact["pid"] for fact in facts if fact.get("event") == "xid")
    assert pids == Counter(range(1, faults.logged + 1)), "a log line was missed or repeated"
    say(f"{faults.logged} log lines gave one event each")
    _audit_alerts([fact for fact in facts if "rule" in fact], held, say)
    _audit_announcements(facts, books, rig, say)


def _audit_alerts(alerts, held, say):
    lives = defaultdict(list)
    for alert in alerts:
        lives[alert["alert_id"]].append(alert["state"])
    odd = {key: life for key, life in lives.items() if sorted(life) != ["firing", "resolved"]}
    assert not odd, [alert for alert in alerts if alert["alert_id"] in odd]
    for name in SINKS:
        seen = defaultdict(list)
        for alert in (fact for fact in _facts(held[name]) if "rule" in fact):
            seen[alert["alert_id"]].append(alert["state"])
        assert seen.keys() == lives.keys(), f"{name} has missed an alert"
        # InfluxDB keeps no order of arrival.
        orders = {
            (*sorted(own),) if name == "influxdb" else (own[0], own[-1]) for own in seen.values()
        }
        assert orders == {("firing", "resolved")}, f"{name} is left with an alert that is firing"
    rules = Counter(alert["rule"] for alert in alerts if alert["state"] == "firing")
    say(
        f"{len(lives)} alerts fired and ended once at each sink, {rules['sink_down']} of them "
        f"sink_down; the pager had {len(held['pager']) - 2 * len(lives)} repeats"
    )


def _audit_announcements(facts, books, rig, say):
    """Each dropped record is in the count of a `records_lost`, and each kill is counted."""
    told = Counter()
    for fact in facts:
        if fact.get("rule") == "records_lost" and fact["state"] == "resolved":
            told[fact["id"]] += fact["count"]
    for name in SINKS:
        assert told[name] == books[name]["records_dropped"], (name, told, books[name])
    assert books["agent/pipeline"]["unclean_stops"] == len(rig.kills_us)
    say(f"records_lost told of {dict(told)}, and all {len(rig.kills_us)} kills were counted")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1, help="of the first round")
    arguments = parser.parse_args()
    for number, done in enumerate(range(0, arguments.faults, _MOST_FAULTS_A_SEED)):
        count, seed = min(arguments.faults - done, _MOST_FAULTS_A_SEED), arguments.seed + number
        print(f"seed {seed}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            run(Path(scratch), count, seed, lambda line: print(line, flush=True))
