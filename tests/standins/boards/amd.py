"""A node of real AMD boards: their states, and their faults as amdsmi shows them.

A fault changes only what amdsmi and sysfs answer. The kernel's message or the event that would come
with it is for the test to add, with `gpu.row.raise_event` or a kernel log of its own.
"""

import ctypes
import dataclasses

from tests.standins import amdsmi, sysfs
from tests.standins.boards import amd_answers as answers
from tests.standins.boards.amd_profiles import AMD_BOARDS
from tests.standins.boards.node import Gpu, Node, change

_LINK_KB_PER_SECOND = 1_000_000
_LINK_ERRORS = {"correctable": "correctable_count", "uncorrectable": "uncorrectable_count"}


class AmdGpu(Gpu):
    pci_vendor, kernel_driver = sysfs.AMD, "amdgpu"

    def __init__(self, node, index, row):
        self.node = node
        super().__init__(node, index, row, self.new_state())
        self.uuid = f"a1ff{self.board.device_id:04x}-0000-1000-80e9-{index + 1:012x}"
        self.serial = f"6923{index:08d}" if self.board.has_serial else None
        self.model = self.board.model
        self.publish()

    def new_state(self):
        board = self.node.board
        return answers.State(board, board.idle, is_energy_stuck=board.energy == "stuck")

    def answers(self):
        """Return all that the GPU answers now, as plain data."""
        board = self.board
        domain, bus, device = (int(part, 16) for part in self.address[:-2].split(":"))
        asic = {
            "market_name": self.model,
            "vendor_id": sysfs.AMD,
            "device_id": board.device_id,
            "asic_serial": self.uuid[-12:].upper(),
            "oam_id": self.index if board.is_mi300 else 0xFFFF,
            "num_of_compute_units": board.compute_units,
            "target_graphics_version": board.target,
        }
        return answers.all_answers(self.state) | {
            "amdsmi_get_gpu_device_uuid": (0, self.uuid),
            "amdsmi_get_gpu_device_bdf": (0, domain << 16 | bus << 8 | device << 3),
            "amdsmi_get_gpu_asic_info": (0, asic),
            "amdsmi_get_gpu_board_info": (0, {"product_serial": self.serial or ""}),
        }

    def publish(self):
        self._write(self.answers())

    def advance(self, seconds):
        state = self.state
        if not state.is_energy_stuck:
            state.joules += state.watts * seconds
        state.link_kb += _LINK_KB_PER_SECOND * seconds * state.load.util / 100
        state.seconds.update(all=seconds, capped=seconds * state.is_capped)
        state.seconds.update(hot=seconds * state.is_hot)
        # In whole watts, a reading at the cap or of a few watts does not move at all.
        spread = 0 if state.is_capped else state.load.watts // 100
        state.extra_watts = self._dice.randint(-spread, spread)
        self._write(answers.moving_answers(state))

    def _run(self, load, is_capped=False):
        state = self.state
        state.load, state.is_capped, state.is_booting = load, is_capped, False
        state.extra_watts = 0
        if self.is_asleep:
            self._wake()

    @property
    def is_asleep(self):
        status = self.node.sysfs.devices / self.address / "power/runtime_status"
        return status.exists() and status.read_text() == "suspended\n"

    def _wake(self):
        self.state.sensor_code = 0
        if self.is_asleep:
            self.node.sysfs.write(self.address, "power/runtime_status", "active")

    @change
    def at_power_cap(self):
        """Hold the power at exactly the cap, in whole watts."""
        loaded = self.board.loaded
        capped = {"watts": self.board.limit_watts, "gfx_mhz": loaded.gfx_mhz * 9 // 10}
        self._run(dataclasses.replace(loaded, **capped), is_capped=True)

    @change
    def booting(self):
        """Take the XGMI links down until another load is chosen. This is inferred from NVLink."""
        self._run(self.board.idle)
        self.state.is_booting = True

    @change
    def asleep(self, code=amdsmi.NOT_SUPPORTED):
        """Suspend the card until a load is chosen. Newer kernels give `amdsmi.BUSY` as the code."""
        self._require(self.board.can_sleep, "runtime suspend")
        self._run(self.board.idle)
        self.node.sysfs.write(self.address, "power/runtime_status", "suspended")
        self.state.sensor_code = code

    @change
    def resetting(self, code=amdsmi.NOT_SUPPORTED):
        """Refuse every sensor until `reset`. Newer kernels give `amdsmi.BUSY` as the code."""
        self._wake()
        self.state.sensor_code = code

    @change
    def links_down(self, count=None):
        """Have the last `count` of the links down, or all of them. With 0, all are up again."""
        links = self.board.links
        self._require(links and (count or 0) <= len(links), "so many links down")
        self.state.failed_links = set(links if count is None else links[len(links) - count :])

    @property
    def link_error_kinds(self):
        return list(_LINK_ERRORS) if self.board.links else []

    @change
    def link_errors(self, kind, count):
        """Add errors of one of `link_error_kinds` to the XGMI block's ECC counts."""
        self._require(kind in self.link_error_kinds, f"XGMI errors of the kind {kind}")
        self.state.errors["xgmi", _LINK_ERRORS[kind]] += count

    @change
    def corrected_errors(self, count):
        self._require(self.board.ecc_blocks, "ECC errors")
        self.state.errors["memory", "correctable_count"] += count

    @change
    def uncorrectable_errors(self, count):
        self._require(self.board.ecc_blocks, "ECC errors")
        self.state.errors["memory", "uncorrectable_count"] += count

    @change
    def bad_pages(self, count):
        """Have this many pages retired."""
        self._require(self.board.bad_page_limit, "bad pages")
        self.state.bad_pages = [answers.RESERVED] * count

    def bad_pages_at_limit(self):
        return self.bad_pages(self.board.bad_page_limit)

    @change
    def retirement_pending(self):
        self._require(self.board.bad_page_limit, "bad pages")
        self.state.bad_pages.append(answers.PENDING)

    @change
    def corrupt_eeprom(self):
        self._require(self.board.bad_page_limit, "a table of bad pages")
        self.state.is_eeprom_corrupt = True

    @change
    def stuck_energy(self):
        self._require(self.board.energy, "an energy counter")
        self.state.is_energy_stuck = True

    def pcie_replays(self, count):
        self._require(self.board.is_mi300, "PCIe replays in its metrics table")
        return super().pcie_replays(count)

    @change
    def thermal_slowdown(self):
        self.state.is_hot = True

    @change
    def end_slowdown(self):
        self.state.is_hot = False

    @change
    def fall_off_bus(self, code=amdsmi.UNEXPECTED_DATA):
        """Fail every sensor while sysfs says that the GPU is active. The code is inferred."""
        self._wake()
        self.state.sensor_code = code

    @change
    def reset(self):
        """End a reset, and leave the GPU idle. The driver keeps its error counts and bad pages."""
        old = self.state
        self.state = dataclasses.replace(
            self.new_state(),
            joules=old.joules if self.board.energy == "stuck" else 0,
            errors=old.errors,
            bad_pages=[answers.RESERVED] * len(old.bad_pages),
            is_eeprom_corrupt=old.is_eeprom_corrupt,
        )
        self._wake()


class AmdNode(Node):
    def __init__(self, standin, board, count=None):
        super().__init__(standin, AMD_BOARDS[board] if isinstance(board, str) else board)
        indexes = range(count or self.board.count)
        self.gpus = [AmdGpu(self, index, standin.add()) for index in indexes]

    def update_list(self):
        for gpu in self.gpus:
            gpu.row.hidden.code = not gpu.is_listed
        self.standin.node.count.answer(ctypes.c_uint32(sum(gpu.is_listed for gpu in self.gpus)))
