"""What the nodes and GPUs of both vendors share: time, load, and a place on the PCI bus."""

import functools
import random
import threading
import time

from tests.standins import sysfs

_REAL_TIME_STEP = 0.05


class CannotHappen(Exception):
    """This board cannot have that fault, or has no way to show it."""


def change(method):
    """Mark a method that changes a GPU's state. It then updates the library and returns the GPU."""

    @functools.wraps(method)
    def changing(self, *arguments, **keywords):
        with self.node.lock:
            method(self, *arguments, **keywords)
            self.publish()
        return self

    return changing


class Gpu:
    """One GPU. `state` is what is true of it, and `row` is its raw slots in the stand-in.

    Only answers that change are written again, so a test can also set a slot of `row` itself.
    """

    pci_vendor: int
    kernel_driver: str

    def __init__(self, node, index, row, state):
        self.node, self.index, self.row, self.state = node, index, row, state
        self.board = node.board
        self.address = self.board.addresses[index]
        self.is_listed = True
        self._is_on_bus = False
        self._dice = random.Random(index)
        self._published = {}
        self._published_link = None
        self._plug_in()

    @change
    def idle(self):
        self._run(self.board.idle)

    @change
    def loaded(self):
        self._run(self.board.loaded)

    def _require(self, condition, what):
        if not condition:
            raise CannotHappen(f"the board {self.board.name} cannot show {what}")

    def _write(self, answers):
        """Give the stand-in those of the answers that it does not have yet."""
        self.row.apply({q: a for q, a in answers.items() if self._published.get(q) != a})
        self._published |= answers
        if self._is_on_bus and self._published_link != self.state.pcie_link:
            self._published_link = self.state.pcie_link
            self.node.sysfs.set_link(self.address, *self.state.pcie_link)

    def _plug_in(self):
        board, tree, port = self.board, self.node.sysfs, None
        # A virtual machine puts a GPU on its root bus, where the slot's width cannot be seen.
        if bus := int(self.address[5:7], 16):
            port = f"{self.address[:5]}{bus - 1:02x}:01.0"
            slot = (board.width, board.generation)
            tree.add(port, sysfs.INTEL, 0x352A, sysfs.PCI_BRIDGE, "pcieport", *slot)
        link = (16, board.device_generation or board.generation, port)
        vendor = self.pci_vendor
        tree.add(self.address, vendor, board.device_id, board.pci_class, self.kernel_driver, *link)
        if board.audio_id:
            audio = self.address[:-1] + "1"
            tree.add(audio, vendor, board.audio_id, sysfs.AUDIO, "snd_hda_intel", *link)
        self._is_on_bus, self._published_link = True, None

    def _unplug(self):
        for function in "01":
            self.node.sysfs.remove(self.address[:-1] + function)
        self._is_on_bus = False

    @change
    def unlist(self, reason):
        """Take the GPU out of the library's list, which renumbers those after it.

        The reason decides what the bus shows. After "container" and "failed_init" the GPU is still
        bound to its driver. "vfio" binds it to vfio-pci, "unbound" to nothing, and with "absent"
        it is not on the bus at all.
        """
        own = self.kernel_driver
        drivers = {"container": own, "failed_init": own, "vfio": "vfio-pci", "unbound": None}
        if reason == "absent":
            self._unplug()
        else:
            self.node.sysfs.bind(self.address, drivers[reason])
        self.is_listed = False
        self.node.update_list()

    @change
    def relist(self):
        self._plug_in()
        self.is_listed = True
        self.node.update_list()

    @change
    def identify(self, uuid=None, serial=None, model=None, address=None):
        """Change who the GPU says it is, or move it to another PCI address."""
        self.uuid, self.serial = uuid or self.uuid, serial or self.serial
        self.model = model or self.model
        if address:
            self._unplug()
            self.address = address
            self._plug_in()

    @change
    def replace(self):
        """Put a new, idle GPU of the same model in this slot. It has its own UUID and serial."""
        self.state = self.new_state()
        self.uuid = f"{self.uuid[:-12]}{self._dice.getrandbits(48):012x}"
        self.serial = self.serial and f"{self._dice.randrange(10**12, 10**13)}"
        self.relist()

    @change
    def pcie(self, width=None, generation=None):
        """Hold the link at or below this width and generation. With neither, it recovers."""
        self._require((width or 1) <= self.board.width, f"{width} lanes")
        self._require((generation or 1) <= self.board.generation, f"PCIe generation {generation}")
        self.state.width_limit, self.state.generation_limit = width, generation

    @change
    def pcie_replays(self, count):
        self.state.replays += count


class Node:
    """A machine with GPUs of one board. `environment` points a process at it."""

    def __init__(self, standin, board):
        self.standin, self.board = standin, board
        self.sysfs, self.environment = standin.sysfs, standin.environment
        self.gpus = []
        self.lock = threading.RLock()
        self._stop, self._clock = threading.Event(), None

    def _each(self, method, *arguments):
        with self.lock:
            for gpu in self.gpus:
                getattr(gpu, method)(*arguments)
        return self

    def idle(self):
        return self._each("idle")

    def loaded(self):
        return self._each("loaded")

    def at_power_cap(self):
        return self._each("at_power_cap")

    def booting(self):
        return self._each("booting")

    def reset(self):
        return self._each("reset")

    def advance(self, seconds):
        """Let time pass without waiting. Until this is called, no reading moves."""
        return self._each("advance", seconds)

    def real_time(self):
        """Advance with the real clock from now on, for an agent that runs as a process."""

        def follow_the_clock():
            last = time.monotonic()
            while not self._stop.wait(_REAL_TIME_STEP):
                now = time.monotonic()
                self.advance(now - last)
                last = now

        if not self._clock:
            self._stop.clear()
            self._clock = threading.Thread(target=follow_the_clock, daemon=True)
            self._clock.start()
        return self

    def stop_real_time(self):
        if self._clock:
            self._stop.set()
            self._clock.join()
            self._clock = None


def pcie_link(state):
    """Return the width and generation at which a GPU's link runs now."""
    board, load = state.board, state.load
    width = min(board.width, load.width or 16, state.width_limit or 16)
    return width, min(board.generation, load.generation or 6, state.generation_limit or 6)


def on_buses(*buses):
    return tuple(f"0000:{bus:02x}:00.0" for bus in buses)
