"""A reader's place in a log that loses its head or its tail, or is replaced."""

from types import SimpleNamespace

import msgspec
from hypothesis import example, given
from hypothesis import strategies as st

from gpustream.sources.kafka.log_position import LogPosition, SavedLogPosition


class Log:
    """Offsets behave as a broker's do: a fetch is out of range unless it is from first to end."""

    def __init__(self):
        self.first, self.messages, self._sent = 0, [], 0

    def append(self, count):
        for _ in range(count):
            self._sent += 1
            offset, value = len(self.messages), b"%d" % self._sent
            self.messages.append(SimpleNamespace(offset=offset, timestamp=self._sent, value=value))

    def read(self, position, at_once):
        """Return the values that the position lets through, up to the log's end."""
        values, end = [], len(self.messages)
        for _ in range(10_000):
            wanted = position.wanted
            if not self.first <= wanted <= end:
                position.note_out_of_range(self.first, end, self.first)
            elif fetched := self.messages[wanted : wanted + at_once]:
                if new := position.accept(fetched):
                    position.advance(new, new[0].timestamp, new[-1].timestamp)
                    values += [message.value for message in new]
            else:
                position.note_answer(1, end)
                position.note_nothing_more()
                if position.wanted == wanted:
                    return values
        raise AssertionError("the position never comes to the end")


def saved_and_restored(position):
    return LogPosition(
        msgspec.json.decode(msgspec.json.encode(position.saved()), type=SavedLogPosition)
    )


STEPS = st.lists(
    st.tuples(
        st.sampled_from(["nothing", "cut", "replace", "expire"]),
        st.integers(1, 300),
        st.integers(0, 400),
        st.booleans(),
    ),
    max_size=6,
)


@given(STEPS, st.sampled_from([1, 7, 256]))
@example([("cut", 1, 0, False)], 7)
def test_every_message_that_the_log_has_is_read_once(steps, at_once):
    log, position = Log(), LogPosition(SavedLogPosition(None, 0))
    log.append(500)
    read = log.read(position, at_once)
    for fault, size, written_afterwards, is_restarted in steps:
        if fault == "cut":
            del log.messages[max(log.first, len(log.messages) - size) :]
        elif fault == "replace":
            log.first, log.messages = 0, []
        elif fault == "expire":
            log.first = min(log.first + size, len(log.messages))
        log.append(written_afterwards)
        position = saved_and_restored(position) if is_restarted else position
        position.verify_again()
        read += log.read(position, at_once)
        assert {message.value for message in log.messages[log.first :]} <= set(read)
        assert len(read) == len(set(read))


def test_messages_that_retention_deleted_unread_are_counted():
    log, position = Log(), LogPosition(SavedLogPosition(None, 0))
    log.append(10)
    log.first = 3
    log.read(position, 5)
    log.append(20)
    log.first = 25
    position.verify_again()
    assert len(log.read(position, 5)) == 5
    assert [(each.cause, each.unread) for each in position.breaks] == [
        ("deleted", 0),
        ("deleted", 15),
    ]


def test_a_topic_that_is_filled_again_between_two_fetches_shows_in_its_first_message():
    log, position = Log(), LogPosition(SavedLogPosition(None, 0))
    log.append(10)
    log.read(position, 5)
    position.note_first_message(0, log.messages[0].timestamp)
    position.note_first_message(4, log.messages[4].timestamp)
    position.note_first_message(0, log.messages[0].timestamp)
    assert log.read(position, 5) == [] and position.breaks == []
    log.messages = []
    log.append(30)
    position.note_first_message(0, log.messages[0].timestamp)
    assert len(log.read(position, 5)) == 30


def test_a_long_run_keeps_few_landmarks():
    log, position = Log(), LogPosition(SavedLogPosition(None, 0))
    log.append(9000)
    log.read(position, 1)
    assert len(position.saved().landmarks) <= 20
