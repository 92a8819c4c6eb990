"""Topics that are deleted, cut, trimmed and widened, against the real broker."""

import signal

import pytest

from tests.support.broker import KafkaBroker, cut_tail
from tests.support.fleet import Fleet, agents_alert, beat, changes, firing_in, fresh
from tests.support.records import at, sample
from tests.support.status import figures

HOSTS = [f"n{number}" for number in range(12)]
HOT = {"name": "hot", "field": "temperature_celsius", "above": 85}


def samples(start, end):
    return [sample(second, up=1) for second in range(start, end)]


def times(records):
    return [record["time_us"] for record in records if record["kind"] == "sample"]


def create_again(fleet, kafka, partitions):
    kafka.delete_topic(fleet.topic)
    kafka.create_topic(fleet.topic, partitions, retention_ms=-1)
    fleet.partitions = partitions
    fleet.reconnect()


@pytest.mark.parametrize("count", [280, 810])
@pytest.mark.parametrize("meanwhile", ["running", "frozen", "stopped"])
def test_a_topic_that_is_created_again_is_read_from_its_start(fleet, kafka, count, meanwhile):
    fleet.send([agents_alert("n1", "a"), *samples(0, 499)])
    copy = fleet.start()
    copy.wait_for(lambda: fleet.committed() == 500)
    if meanwhile != "running":
        copy.process.send_signal(signal.SIGSTOP) if meanwhile == "frozen" else copy.stop()
    create_again(fleet, kafka, fleet.partitions)
    fleet.send(samples(499, 499 + count))
    if meanwhile == "frozen":
        copy.process.send_signal(signal.SIGCONT)
    copy = fleet.start() if meanwhile == "stopped" else copy
    copy.wait_for_log("its topic has been created again")
    copy.wait_for(lambda: len(set(times(fleet.records("sample")))) == 499 + count)
    copy.wait_for(lambda: fleet.committed() == count)
    assert "a" in firing_in(copy)


def test_a_topic_that_has_gone_raises_source_down_until_it_is_back(fleet, kafka):
    fleet.send([agents_alert("n1", "a")])
    fleet.wait_until_reading(copy := fleet.start())
    copy.wait_for(lambda: copy.records("alert"))
    kafka.delete_topic(fleet.topic)
    [down] = copy.wait_for(lambda: copy.records("alert")[1:])
    assert "a" in firing_in(copy)
    assert down["tags"]["rule"] == "source_down" and "no longer exists" in down["values"]["message"]
    kafka.create_topic(fleet.topic, fleet.partitions)
    fleet.reconnect()
    fleet.send(samples(0, 3))
    copy.wait_for(lambda: len(copy.records("sample")) == 3 and len(copy.records("alert")) == 3)


def test_the_alerts_of_partitions_that_no_longer_exist_are_kept(fleet, kafka):
    fleet.send([agents_alert(host, host) for host in HOSTS])
    copy = fleet.start()
    copy.wait_for(lambda: fleet.committed() == 12)
    assert copy.stop() == 0
    create_again(fleet, kafka, 1)
    second = fleet.start()
    second.wait_for(lambda: firing_in(second) == set(HOSTS))
    fleet.send([agents_alert(host, host, "resolved") for host in HOSTS])
    second.wait_for(
        lambda: (
            not any(
                kind == "host" and saved["alerts"] for (kind, _, _), saved in fleet.state().items()
            )
        )
    )
    assert sorted(changes(second.records())) == sorted((host, "resolved") for host in HOSTS)


@pytest.mark.parametrize("is_running", [True, False])
def test_a_log_that_loses_its_tail_is_read_on_from_its_new_end(tmp_path, is_running):
    (folder := tmp_path / "kafka").mkdir()
    with KafkaBroker(folder) as kafka, Fleet(kafka, tmp_path, partitions=1) as fleet:
        for start in range(0, 1000, 100):
            fleet.send(samples(start, start + 100))
        copy = fleet.start()
        copy.wait_for(lambda: fleet.committed() == 1000)
        assert is_running or copy.stop() == 0
        kafka.stop()
        cut_tail(folder / f"data/{fleet.topic}-0", batches=1)
        kafka.start()
        fleet.reconnect()
        fleet.send(samples(1000, 1300))
        copy = copy if is_running else fleet.start()
        copy.wait_for(lambda: at(1299) in times(copy.records()))
        assert times(fleet.records("sample")) == list(map(at, range(1300)))
        assert "has lost its tail" in copy.log


def test_what_retention_has_deleted_unread_is_counted(fleet, kafka):
    fleet.send(samples(0, 10))
    first = fleet.start()
    first.wait_for(lambda: fleet.committed() == 10)
    assert first.stop() == 0
    fleet.send(samples(10, 30))
    kafka.delete_records(fleet.topic)
    fleet.send(samples(30, 35))
    second = fleet.start()
    second.wait_for(lambda: len(second.records("sample")) == 5 and second.records("alert"))
    source = figures(second.socket)["source/kafka"]
    assert source["records_skipped"] == 20 and "waits for a heartbeat" in source["problem"]


def test_hosts_take_their_alerts_with_them_when_partitions_are_added(fleet, kafka):
    silent = {"name": "silent", "absent": "8s"}
    pipeline = {"transforms": [{"type": "threshold", "rules": [HOT, silent]}]}
    copies = [fleet.start(**pipeline) for _ in range(2)]
    fleet.wait_until_reading(*copies)
    alive, dead = HOSTS[:8], HOSTS[8:]

    def poll(hosts, celsius):
        fleet.send([fresh(host, temperature_celsius=celsius) for host in hosts])

    def told(rule):
        return [alert for alert in fleet.records("alert") if alert["tags"]["rule"] == rule]

    fleet.send([agents_alert(host, host) for host in HOSTS])
    poll(HOSTS, 90.0)
    copies[0].wait_for(lambda: len(told("hot")) == 12)
    kafka.add_partitions(fleet.topic, 7)
    fleet.partitions = 7
    fleet.reconnect()
    copies[0].wait_for(
        lambda: fleet.send([fresh(h, up=1) for h in alive]) or len(told("silent")) >= 4
    )
    copies[0].wait_for(lambda: poll(alive, 50.0) or len(told("hot")) == 20)
    copies[0].wait_for(lambda: poll(alive, 50.0) or len(firing_in(*copies)) == 12 + 4 + 4)
    assert sorted(alert["tags"]["host"] for alert in told("silent")) == sorted(dead)
    assert len(set(changes(told("hot")))) == len(told("hot")) == 20 and len(told("xid")) == 12


def test_no_alert_stays_behind_when_a_topic_is_created_again_twice(fleet, kafka):
    def is_agreed(alerts):
        fleet.send([fresh(host, up=1) for host in HOSTS])
        return firing_in(copy) == {alert.values["alert_id"] for alert in alerts}

    copy, alerts = fleet.start(), []
    fleet.wait_until_reading(copy)
    for count in (5, 3):
        create_again(fleet, kafka, count)
        endings = [agents_alert(a.tags["host"], a.values["alert_id"], "resolved") for a in alerts]
        alerts = [agents_alert(host, f"{host}-{count}") for host in HOSTS]
        fleet.send(endings + alerts)
        copy.wait_for(lambda alerts=alerts: is_agreed(alerts))


@pytest.mark.parametrize(
    ("counts", "is_stopped"), [((7, 4), False), ((7, 4), True), ((7, 5), False), ((5, 7), False)]
)
def test_an_alert_has_one_resolution_however_soon_its_host_moves_again(
    fleet, kafka, counts, is_stopped
):
    """The hosts move, resolve their alerts, and move again before their state has followed."""

    def is_firing_nothing():
        fleet.send([each for host in HOSTS for each in (fresh(host, up=1), beat(host))])
        return not firing_in(copy)

    copy = fleet.start()
    fleet.send(alerts := [agents_alert(host, host) for host in HOSTS])
    copy.wait_for(lambda: fleet.committed() == 12)
    kafka.add_partitions(fleet.topic, counts[0])
    fleet.partitions = counts[0]
    fleet.reconnect()
    fleet.send([beat(alert.tags["host"], alert) for alert in alerts])
    fleet.send([agents_alert(host, host, "resolved") for host in HOSTS])
    copy.wait_for(lambda: fleet.committed() == 36)
    if is_stopped:
        assert copy.stop() == 0
    create_again(fleet, kafka, counts[1])
    if is_stopped:
        fleet.send([beat(host) for host in HOSTS])
        fleet.wait_until_reading(copy := fleet.start())
    copy.wait_for(is_firing_nothing)
    assert copy.stop() == 0
    told = {change for change in changes(fleet.records("alert")) if change[0] in HOSTS}
    assert told == {(host, state) for host in HOSTS for state in ("firing", "resolved")}
