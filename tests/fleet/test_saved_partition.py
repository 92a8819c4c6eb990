"""A partition's entries in the state topic, with a list in place of the topic."""

from hypothesis import given
from hypothesis import strategies as st

from gpustream.runtime.fleet.saved_forms import ARRIVAL, HOST, Key
from gpustream.runtime.fleet.saved_partition import NO_GENERATION, SavedPartition, decode_key


def write(saved, log):
    for key, value in saved.changes().items():
        saved.note_written(key, value, len(log))
        log.append((saved.encode_key(key), value, saved.generation))
    read(log, saved)


def read(log, saved=None, start=0):
    saved = saved or SavedPartition("g", "t", 0)
    for offset in range(max(start, saved.read_offset), len(log)):
        key, value, generation = log[offset]
        saved.apply(decode_key(key), value, generation, offset)
    saved.read_offset = len(log)
    return saved


def owner_of(log):
    saved = read(log)
    saved.claim(0)
    write(saved, log)
    return saved


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.integers(0, 3)), max_size=60))
def test_the_end_of_the_log_has_all_the_entries(changes):
    log = []
    saved = owner_of(log)
    saved.put(Key(HOST, "s", "unchanging"), b"x")
    for number, (name, size) in enumerate(changes):
        key = Key(HOST, "s", name)
        saved.put(key, bytes([number]) * size * 100_000) if size else saved.delete(key)
        write(saved, log)
        assert read(log, start=saved.first_offset).entries == saved.entries
        assert sum(len(value or b"") for _, value, _ in log[saved.first_offset :]) < 8_000_000


def test_what_a_former_owner_writes_late_is_passed_over():
    log = []
    old = owner_of(log)
    old.put(kept := Key(HOST, "s", "n1"), b"1")
    write(old, log)
    new = owner_of(log)
    new.put(Key(HOST, "s", "n2"), b"new")
    write(new, log)
    old.put(Key(HOST, "s", "n2"), b"stale")
    old.delete(kept)
    write(old, log)
    assert read(log).entries == read(log, start=new.first_offset).entries == new.entries
    assert old.is_fenced and not read(log, new).is_fenced


def test_an_arrival_is_found_by_the_next_owner_until_it_has_been_dealt_with():
    log = []
    saved = owner_of(log)
    log.append((saved.encode_key(key := Key(ARRIVAL, "s", "n1")), b"1", NO_GENERATION))
    assert read(log, saved).new_arrivals == {key: b"1"}
    write(saved, log)
    assert read(log, start=saved.first_offset).new_arrivals == {key: b"1"}
    saved.delete(key)
    write(saved, log)
    assert read(log).new_arrivals == {}


def test_everything_is_written_again_to_a_state_topic_that_is_new():
    saved = owner_of(log := [])
    saved.state_partition = 0
    for name in "abc":
        saved.put(Key(HOST, "s", name), b"1")
    write(saved, log)
    saved.put(Key(HOST, "s", "a"), b"2")
    write(saved, new_log := [])
    write(saved, new_log)
    assert read(new_log).entries == saved.entries
