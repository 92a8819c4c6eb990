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
from tests.system.rig import GPUS, SINKS, Rig

# A stop waits 5 s for a sink that is down, and a start and a hung GPU take seconds too.
_LONGEST_GAP_US = 20 * 10**6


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
        return not any(books[name]["records_queued"] for name in SINKS) and books

    books = rig.wait_for(drained)
    rig.end(signal.SIGTERM)
    assert not [line for line in rig.log if "Traceback" in line]
    return books


def _is_late(key, rig):
    """Whether it is of the last second before a kill."""
    return any(0 <= kill - key[1] <= 10**6 for kill in rig.kills_us)


def _times_of(gpu, produced):
    return sorted(key[1] for key in produced if key[0] == "sample" and key[2] == gpu)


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
    for name in SINKS:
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

    times = defaultdict(list)
    for key in dict.fromkeys(map(identity, held["kafka"])):
        times[key[2] if key[0] == "sample" else None].append(key[1])
    assert all(own == sorted(own) for gpu, own in times.items() if gpu), "out of order"

    gaps = (b - a for gpu in range(GPUS) for a, b in pairwise(_times_of(uuid(gpu), produced)))
    assert max(gaps) < _LONGEST_GAP_US, "sampling stood still"
    states = [
        (r["values"]["alert_id"], r["values"]["state"])
        for r in held["kafka"]
        if r["kind"] == "alert"
    ]
    first = {pair: at for at, pair in reversed(list(enumerate(states)))}
    assert all(first.get((key, "firing"), -1) <= at for (key, _), at in first.items())

    # InfluxDB's rows have their values among the tags.
    facts = [
        {**r["tags"], **r.get("values", {})} for r in produced.values() if r["kind"] != "sample"
    ]
    pids = Counter(fact["pid"] for fact in facts if fact.get("event") == "xid")
    assert pids == Counter(range(1, faults.logged + 1)), "a log line was missed or repeated"
    lives = defaultdict(list)
    for fact in (fact for fact in facts if "rule" in fact):
        lives[fact["alert_id"]].append(fact["state"])
    assert {tuple(sorted(life)) for life in lives.values()} == {("firing", "resolved")}
    say(f"{faults.logged} log lines gave one event each; {len(lives)} alerts fired and ended once")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=210)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch), arguments.faults, arguments.seed, lambda line: print(line, flush=True))
