"""A node of real NVIDIA boards: their states, and their faults as NVML shows them.

A fault changes only what NVML answers. The Xid that would come with it is for the test to raise,
with `gpu.row.raise_event` or a line in a kernel log of its own.
"""

import dataclasses

from tests.standins import nvml, sysfs
from tests.standins.boards import nvidia_answers as answers
from tests.standins.boards.node import Gpu, Node, change
from tests.standins.boards.nvidia_profiles import AMPERE, BLACKWELL, NVIDIA_BOARDS, POWER_CAP

_HARDWARE_SLOWDOWN = 0x8
_INSUFFICIENT_RESOURCES = 23
_LINK_KIB_PER_SECOND = 1 << 20
_UNHEALTHY, _LIMITED_CAPACITY = 2, 3
# The parts of the fabric's health mask, as nvml.h has them: shift, width and the value of a fault.
_FABRIC_FAULTS = {
    "degraded_bandwidth": (0, 0x3, 1),
    "route_recovery": (2, 0x3, 1),
    "route_unhealthy": (4, 0x3, 1),
    "access_timeout": (6, 0x3, 1),
    "incorrect_configuration": (8, 0xF, 5),
}


class NvidiaGpu(Gpu):
    pci_vendor, kernel_driver = sysfs.NVIDIA, "nvidia"

    def __init__(self, node, index, row):
        self.node = node
        super().__init__(node, index, row, self.new_state())
        board = self.board
        self.uuid, self.model = nvml.uuid(index), board.model
        self.serial = None if board.is_geforce else f"165012400000{index // board.gpus_per_serial}"
        row.load({})
        row.mixed_batch.code = board.mixed_batch_code
        self.publish()

    def new_state(self):
        node = self.node
        return answers.State(node.board, node.driver, node.board.idle, node.is_privileged)

    def answers(self):
        """Return all that the GPU answers now, as plain data."""
        domain, bus, device = (int(part, 16) for part in self.address[:-2].split(":"))
        pci_id = self.board.device_id << 16 | sysfs.NVIDIA
        pci = {"domain": domain, "bus": bus, "device": device, "pciDeviceId": pci_id}
        return answers.all_answers(self.state) | {
            "nvmlDeviceGetName": (0, self.model),
            "nvmlDeviceGetUUID": (0, self.uuid),
            "nvmlDeviceGetSerial": (0, self.serial) if self.serial else answers.REFUSED,
            "nvmlDeviceGetPciInfo": (0, pci),
        }

    def publish(self):
        current = self.answers()
        if self._published.keys() - current.keys():
            # An answer can only be taken back by starting again.
            self._published = {}
            self.row.load({})
        self._write(current)
        for row, instance in zip(self.row.instances, self.board.instances, strict=False):
            row.apply(answers.instance_answers(self.state, instance))

    def advance(self, seconds):
        state = self.state
        state.millijoules += answers.milliwatts(state) * seconds
        state.link_kib += _LINK_KIB_PER_SECOND * seconds * state.load.util / 100
        for number, reasons in answers.REASON_FIELDS.items():
            if state.reasons & reasons:
                state.reason_seconds[number] += seconds
        # The captures of a steady load move by about half a percent and one degree.
        state.power_factor = self._dice.uniform(0.995, 1.005)
        state.extra_celsius = self._dice.randint(0, 1)
        self._write(answers.moving_answers(state))

    def _run(self, load):
        self.state.load, self.state.is_booting = load, False

    @change
    def at_power_cap(self):
        loaded = self.board.loaded
        capped = {"watts": self.board.limit_watts, "sm_mhz": loaded.sm_mhz * 9 // 10}
        self._run(dataclasses.replace(loaded, reasons=POWER_CAP, **capped))

    @change
    def booting(self):
        """Take the links down and the fabric back to its start, until another load is chosen.

        A board with ECC shows full utilisation while it scrubs its memory, as nvml.h warns.
        """
        util = 0 if self.board.is_geforce else 100
        self.state.load = dataclasses.replace(self.board.idle, util=util)
        self.state.is_booting = True

    @change
    def links_down(self, count=None):
        """Have the last `count` of the links down, or all of them. With 0, all are up again."""
        links = self.board.links
        self._require(links and (count or 0) <= len(links), "so many links down")
        self.state.failed_links = set(links if count is None else links[len(links) - count :])

    @property
    def link_error_kinds(self):
        if not self.board.links:
            return []
        is_nvlink5 = self.board.architecture >= BLACKWELL
        return list(answers.NVLINK5_ERRORS if is_nvlink5 else answers.OLDER_LINK_ERRORS)

    @change
    def link_errors(self, kind, count, link=1):
        """Add errors of one of `link_error_kinds` to a link."""
        self._require(kind in self.link_error_kinds, f"NVLink errors of the kind {kind}")
        self._require(link in self.board.links, f"errors on link {link}")
        self.state.link_errors[kind, link] += count

    @change
    def fabric_failed(self, status=_INSUFFICIENT_RESOURCES):
        """End the fabric's start with an error, as in Azure/azhpc-images#506."""
        self._require(self.board.has_fabric, "a fabric state")
        self.state.fabric_state, self.state.fabric_status = answers.COMPLETED, status

    @change
    def fabric_stuck(self):
        """Leave the fabric's start in progress, as in NVIDIA/gpu-operator#2511."""
        self._require(self.board.has_fabric, "a fabric state")
        self.state.fabric_state = answers.IN_PROGRESS

    @change
    def fabric_unhealthy(self, fault=None):
        """Set one fault in the health mask. By default it is one that this board reports."""
        healthy = self.board.fabric_health
        self._require(healthy, "the fabric's health")
        fault = fault or ("route_unhealthy" if healthy & 0x30 else "access_timeout")
        shift, width, value = _FABRIC_FAULTS[fault]
        # No capture of a healthy board has a value for the configuration.
        self._require(healthy >> shift & width or fault == "incorrect_configuration", fault)
        self.state.fabric_health = healthy & ~(width << shift) | value << shift
        is_limited = fault == "degraded_bandwidth"
        self.state.fabric_summary = _LIMITED_CAPACITY if is_limited else _UNHEALTHY

    @change
    def recovery_action(self, action):
        self._require(self.state.has_driver(565), "a recovery action with this driver")
        self.state.recovery_action = action

    @change
    def corrected_errors(self, count):
        self._require(not self.board.is_geforce, "ECC errors")
        self.state.corrected += count

    @change
    def uncorrectable_errors(self, count):
        self._require(not self.board.is_geforce, "ECC errors")
        self.state.uncorrected += count

    def _flag(self, name, call, what):
        """Set a flag, unless the board refuses the call that would show it."""
        self._require(self.answers().get(call, answers.REFUSED)[0] in (0, 14), what)
        self.state.flags.add(name)

    @change
    def remap_pending(self):
        self._flag("pending", "nvmlDeviceGetRemappedRows", "remapped rows")
        self.state.repaired += 1

    @change
    def remap_failed(self):
        self._flag("remap_failed", "nvmlDeviceGetRemappedRows", "remapped rows")

    @change
    def retirement_pending(self):
        self._require(self.board.architecture < AMPERE, "retired pages")
        self.state.flags.add("pending")
        self.state.repaired += 1

    @change
    def sram_threshold_exceeded(self):
        self._flag("sram", "nvmlDeviceGetSramEccErrorStatus", "the SRAM error threshold")

    @change
    def unrepairable_memory(self):
        self._flag("unrepairable", "nvmlDeviceGetUnrepairableMemoryFlag_v1", "unrepairable memory")

    @change
    def repair_pending(self, part="channel"):
        """The part is "channel" or "tpc"."""
        self._require(part in ("channel", "tpc"), f"the repair of a {part}")
        self._flag(part, "nvmlDeviceGetRepairStatus", "a pending repair")

    @change
    def corrupt_inforom(self):
        self._flag("inforom", "nvmlDeviceValidateInforom", "a corrupt InfoROM")

    @change
    def thermal_slowdown(self, hardware=True):
        reasons = _HARDWARE_SLOWDOWN | answers.HARDWARE_THERMAL if hardware else 0
        self.state.slowdown_reasons = reasons | answers.SOFTWARE_THERMAL

    @change
    def power_brake(self):
        self.state.slowdown_reasons = _HARDWARE_SLOWDOWN | answers.POWER_BRAKE

    @change
    def end_slowdown(self):
        self.state.slowdown_reasons = 0

    @change
    def needs_reset(self, *questions):
        """Answer "reset required" to these questions, or else to that for the temperature.

        A driver that has a recovery action also asks for a reset there.
        """
        self.state.calls_that_need_reset = questions or ("nvmlDeviceGetTemperature 0",)
        self.state.recovery_action = 1

    @change
    def fall_off_bus(self, code=nvml.GPU_LOST):
        """Fail every call. Real drivers often say `nvml.UNKNOWN` instead. Sysfs keeps the GPU."""
        self.row.every_call.code = code

    @change
    def reset(self):
        """Clear what a reset or a reboot clears, and leave the GPU idle. Worn memory stays worn."""
        old = self.state
        self.state = dataclasses.replace(
            self.new_state(),
            millijoules=0,
            earlier_corrected=old.earlier_corrected + old.corrected,
            earlier_uncorrected=old.earlier_uncorrected + old.uncorrected,
            repaired=old.repaired,
            flags=old.flags - {"pending", "channel", "tpc"},
        )
        self.row.every_call.code = 0

    def replace(self):
        self.row.every_call.code = 0
        return super().replace()


class NvidiaNode(Node):
    """`driver` is another release than the captured one. An agent that is not `privileged` is
    denied the SRAM status, and under MIG the whole GPU's memory and processes, as nvml.h says.
    """

    def __init__(self, library, state_file, board, count=None, driver=None, privileged=True):
        board = NVIDIA_BOARDS[board] if isinstance(board, str) else board
        count = count or board.count
        super().__init__(nvml.NvmlStandIn(library, state_file, count), board)
        self.driver, self.is_privileged = driver or board.driver, privileged
        self.standin.node.driver_version.text = self.driver.encode()
        for index in range(count):
            self.sysfs.remove(nvml.address(index))
        self.gpus = [NvidiaGpu(self, index, row) for index, row in enumerate(self.standin.gpus)]
        self.switches = [f"0000:{0xF0 + number:02x}:00.0" for number in range(len(board.switches))]
        for address, device in zip(self.switches, board.switches, strict=True):
            self.sysfs.add(address, sysfs.NVIDIA, device, sysfs.NVSWITCH, "nvidia-nvswitch", 2, 3)

    def hide_switches(self):
        """Take the NVSwitches off the bus, as in a virtual machine whose host keeps them."""
        for address in self.switches:
            self.sysfs.remove(address)
        return self

    def set_driver(self, release):
        self.driver = release
        self.standin.node.driver_version.text = release.encode()
        for gpu in self.gpus:
            gpu.state.driver = release
        return self._each("publish")

    def update_list(self):
        for gpu in self.gpus:
            gpu.row.hidden.value = not gpu.is_listed
        self.standin.node.count.value = sum(gpu.is_listed for gpu in self.gpus)
