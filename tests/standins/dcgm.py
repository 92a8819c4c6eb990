"""A stand-in for nv-hostengine, with its limits and traps. dcgm_bindings/ speaks to it in JSON."""

import itertools
import json
import socket
import socketserver
import threading
import time
from collections import defaultdict
from pathlib import Path

BINDINGS = Path(__file__).with_name("dcgm_bindings")
GPU, SWITCH, INSTANCE, LINK = 1, 3, 4, 6
BAD_PARAMETER, NOT_SUPPORTED, NO_DATA, NOT_WATCHED, LIMIT, DUPLICATE = -1, -6, -14, -16, -24, -26
NOT_BY_THIS_CALL, NO_PROFILING = -32, -36
BLANK = 0x7FFFFFFFFFFFFFF0
SWITCH_ID = 0x1234
_OF_EVENTS = (230, 856, 857)


def uuid(index):
    return f"GPU-5b4e0000-1111-2222-3333-{index:012x}"


def now_us():
    return time.time_ns() // 1000


class Failure(Exception):
    pass


class HostEngine:
    def __init__(self):
        self.values = {
            (GPU, 0): {150: 61, 155: 250.5, 156: 123_456, 203: 80, 252: 1024},
            (GPU, 1): {150: 62, 155: 251.5, 156: 223_456, 203: 81, 252: 2048},
            (SWITCH, SWITCH_ID): {858: 45, 864: 0, 866: 0, 867: 5, 868: 0, 869: 0},
        }
        """What each entity would read now. Any other field is "not supported"."""
        self.model = "NVIDIA A100"
        self.link_bits = 16
        self.link_states = {(GPU, 0): [3, 2, 0], (SWITCH, SWITCH_ID): [0, 3, 1]}
        self.instances = {}
        """By entity id: its GPU and NVML's id for it."""
        self.unwatchable = {}
        self.spoilers = set()
        """Fields that fail every read of their group."""
        self.is_stalled = False
        self.groups, self.field_groups, self.watches = {}, {}, {}
        self.series = defaultdict(list)
        self.address = "127.0.0.1:0"
        self.lock, self._ids, self._clients = threading.RLock(), itertools.count(2), set()

    def __enter__(self):
        engine = self

        class Client(socketserver.StreamRequestHandler):
            disable_nagle_algorithm = True

            def handle(self):
                engine._clients.add(self.connection)
                try:
                    for line in self.rfile:
                        self.wfile.write(engine._answer(self, *json.loads(line)))
                except OSError:
                    pass
                finally:
                    engine._forget(self)

        class Server(socketserver.ThreadingTCPServer):
            allow_reuse_address = daemon_threads = True

        self._server = Server(("127.0.0.1", int(self.address.partition(":")[2])), Client)
        self.address = f"127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._server.shutdown()
        self._server.server_close()
        with self.lock:
            for connection in self._clients:
                connection.shutdown(socket.SHUT_RDWR)
            self.series.clear()

    def add_link(self, number, values):
        packed = SWITCH | number << 8 | SWITCH_ID % 2 ** (24 - self.link_bits) << 8 + self.link_bits
        self.values[LINK, packed] = values

    def store(self, entity, field, value, time_us=None):
        with self.lock:
            self.series[entity, field].append((time_us or now_us(), value))

    def watched(self):
        with self.lock:
            return {(entity, field) for _, entity, field in self.watches}

    def _forget(self, client):
        with self.lock:
            self._clients.discard(client.connection)
            self.left_behind = 0
            for table in (self.groups, self.field_groups):
                for key in [key for key, entry in table.items() if entry[0] is client]:
                    self.left_behind += 1
                    del table[key]
            self.watches = {key: one for key, one in self.watches.items() if key[0] is not client}

    def _answer(self, client, name, *arguments):
        with self.lock:
            self._poll()
            try:
                answer = [0, getattr(self, name)(client, *arguments)]
            except Failure as failure:
                answer = [failure.args[0], None]
        return json.dumps(answer).encode() + b"\n"

    def _poll(self):
        """Each field has a time of its own, as the engine reads one after another."""
        now = self.polled_us = now_us()
        for key, (interval, due) in self.watches.items():
            _, entity, field = key
            while due + field <= now:
                if not (self.is_stalled or field in _OF_EVENTS or field in self.spoilers):
                    self.store(entity, field, self._read(entity, field), due + field)
                due += interval
            self.watches[key] = interval, due

    def _read(self, entity, field):
        return self.values.get(entity, {}).get(field, BLANK + 2)

    def entities(self, _, kind):
        if kind == LINK:
            raise Failure(NOT_SUPPORTED)
        return [number for own, number in self.values if own == kind]

    def identifiers(self, _, gpu):
        bus_id = f"00000000:{0x1A + gpu:02X}:00.0"
        return {
            "uuid": uuid(gpu),
            "deviceName": self.model,
            "pciBusId": bus_id,
            "serial": "<<<NULL>>>",
        }

    def hierarchy(self, _):
        return [[number, *rest] for number, rest in self.instances.items()]

    def links(self, _):
        return [[*entity, states] for entity, states in self.link_states.items()]

    def create(self, client, table, name, members):
        table = getattr(self, table)
        if len(table) >= 62:
            raise Failure(LIMIT)
        if any(name == entry[1] for entry in table.values()):
            raise Failure(DUPLICATE)
        if len(members) > 127 or any(field >= 2000 for field in members):
            raise Failure(BAD_PARAMETER)
        table[number := next(self._ids)] = client, name, members
        return number

    def add_entity(self, _, group, kind, number):
        self.groups[group][2].append((kind, number))

    def destroy(self, _, table, number):
        del getattr(self, table)[number]

    def _pairs(self, group, fields):
        return list(itertools.product(self.groups[group][2], self.field_groups[fields][2]))

    def watch(self, client, group, fields, interval):
        for _, field in self._pairs(group, fields):
            if field in self.unwatchable:
                raise Failure(self.unwatchable[field])
        # A connection is one watcher, so a second watch of a field replaces its first.
        due = now_us() - 2000
        for key in ((client, *pair) for pair in self._pairs(group, fields)):
            self.watches[key] = interval, min(self.watches.get(key, (0, due))[1], due + interval)

    def unwatch(self, client, group, fields):
        for pair in self._pairs(group, fields):
            self.watches.pop((client, *pair), None)
        if any(kind in (SWITCH, LINK) for kind, _ in self.groups[group][2]):
            for key in [key for key in self.watches if key[1][0] in (SWITCH, LINK)]:
                del self.watches[key]

    def since(self, _, group, fields, cursor):
        now, found = self.polled_us - 2000, []
        for entity, field in self._pairs(group, fields):
            if field in self.spoilers or (entity, field) not in self.watched():
                raise Failure(NOT_SUPPORTED if field in self.spoilers else NOT_WATCHED)
            own = self.series[entity, field]
            new = [[*entity, field, 0, *one] for one in own if cursor <= one[0] <= now + 2000]
            found += new or [[*entity, field, NO_DATA, 0, BLANK]]
        return found, now + 1

    def latest(self, _, kind, number, fields, is_live):
        entity = kind, number
        if is_live and kind == SWITCH:
            raise Failure(NOT_BY_THIS_CALL)
        if is_live:
            return [[field, 0, now_us(), self._read(entity, field)] for field in fields]
        return [
            [field, 0, *own[-1]]
            if (own := self.series[entity, field])
            else [field, NOT_SUPPORTED if field in self.spoilers else NO_DATA, 0, 0]
            for field in fields
        ]
