"""Every default rule on fields, on every real board: quiet when healthy, and one page when sick."""

from functools import partial

import pytest

from gpustream.alerts.defaults import DEFAULT_RULES
from tests.standins import amdsmi
from tests.standins.boards import BOARDS, NVIDIA_BOARDS
from tests.standins.boards.nvidia_answers import UINT32
from tests.support.simulated_time import WatchedNode

NVIDIA, EVERY = set(NVIDIA_BOARDS), set(BOARDS)
MIG = {name for name in NVIDIA if name.endswith("-mig")}
NVLINK4, NVLINK5 = {"a100", "h100", "h200", "h100-nvl"}, {"b200", "gb200"}
LINKED = NVLINK4 | NVLINK5 | {"mi300x"}
FABRIC = {"h100", "h100-mig", "h200", "h200-mig"} | NVLINK5
ECC = EVERY - {"geforce", "radeon"}
REMAPPING = NVIDIA - MIG - {"t4", "geforce"}
INSTINCT = {"mi300x", "mi100"}
NEW_DRIVER = {"h100", "h100-mig", "h200", "h200-mig", "gb200"}


@pytest.fixture
def watch(request, monkeypatch):
    def watch(board, count=None, prepare=lambda node: None, **options):
        make = request.getfixturevalue("nvidia_node" if board in NVIDIA_BOARDS else "amd_node")
        node = make(board, count or min(3, len(BOARDS[board].addresses)))
        prepare(node)
        return WatchedNode(node, monkeypatch, **options)

    return watch


@pytest.mark.parametrize("board", BOARDS)
def test_a_healthy_node_is_quiet_while_it_boots_idles_works_and_sits_at_its_power_cap(watch, board):
    watched = watch(board, prepare=lambda node: node.booting()).run(240)
    for load in ("idle", "loaded", "at_power_cap", "idle"):
        getattr(watched.node, load)()
        watched.run(700 if load in ("loaded", "at_power_cap") else 350)
        assert watched.health.blind_spots() == []
    assert watched.pages() == []
    assert {sample.values["up"] for sample in watched.latest} == {1}


def once(method, *arguments, seconds=80, **keywords):
    def inflict(gpu, watched):
        getattr(gpu, method)(*arguments, **keywords)
        watched.run(seconds)

    return inflict


def at_each_poll(method, *arguments, seconds=40):
    def inflict(gpu, watched):
        watched.run(seconds, each_poll=partial(getattr(gpu, method), *arguments))

    return inflict


def link_errors(kind, count):
    return at_each_poll("link_errors", kind, count)


def throttling_that_comes_and_goes(gpu, watched):
    for _ in range(14):
        gpu.thermal_slowdown()
        watched.run(20)
        gpu.end_slowdown()
        watched.run(10)


def one_generation_slower(gpu, watched):
    once("pcie", generation=gpu.board.generation - 1)(gpu, watched)


def corrupt_inforom(gpu, watched):
    gpu.corrupt_inforom()
    watched.run(3 * 3600, every=3600)


CRITICAL_RESET, WARNING_RESET = ("critical", "reset_gpu"), ("warning", "reset_gpu")
REBOOT, RETURN = ("critical", "reboot_node"), ("critical", "contact_support")
SUPPORT, WARNING = ("warning", "contact_support"), ("warning", None)

# Each fault, the boards that can show it, and the rule, severity and action of its one page.
# fmt: off
FAULTS = [
    (once("fall_off_bus"), EVERY, "gpu_lost", REBOOT),
    (once("links_down", 2), LINKED, "link_down", CRITICAL_RESET),
    (once("links_down"), LINKED, "link_down", CRITICAL_RESET),
    (once("fabric_failed"), FABRIC, "fabric", CRITICAL_RESET),
    (once("fabric_stuck", seconds=330), FABRIC, "fabric", REBOOT),
    (once("fabric_unhealthy", "route_unhealthy"), {"gb200"}, "fabric", CRITICAL_RESET),
    (once("recovery_action", 1), NVIDIA, "recovery_action", CRITICAL_RESET),
    (once("recovery_action", 2), NVIDIA, "recovery_action", REBOOT),
    (once("recovery_action", 3), NVIDIA, "recovery_action", ("warning", "restart_app")),
    (once("uncorrectable_errors", 1), ECC, "ecc_uncorrectable", CRITICAL_RESET),
    (at_each_poll("corrected_errors", 177_000, seconds=180), ECC, "ecc_storm", SUPPORT),
    (once("remap_pending"), REMAPPING, "row_remap_pending", WARNING_RESET),
    (once("remap_failed"), REMAPPING, "row_remap_failed", RETURN),
    (once("sram_threshold_exceeded"), NVIDIA - {"t4", "geforce"}, "memory_worn", RETURN),
    (once("unrepairable_memory"), NEW_DRIVER, "memory_worn", RETURN),
    (once("bad_pages_at_limit"), INSTINCT, "memory_worn", RETURN),
    (once("bad_pages", 1), INSTINCT, "retired_pages", WARNING),
    (once("repair_pending", "channel"), NEW_DRIVER, "repair_pending", WARNING_RESET),
    (once("repair_pending", "tpc"), NEW_DRIVER, "repair_pending", WARNING_RESET),
    (once("retirement_pending"), {"t4"}, "repair_pending", WARNING_RESET),
    (corrupt_inforom, NVIDIA - {"geforce"}, "inforom_corrupt", SUPPORT),
    (once("pcie", width=4), EVERY, "pcie_narrow", SUPPORT),
    (one_generation_slower, EVERY, "pcie_slow", SUPPORT),
    (at_each_poll("pcie_replays", 500), NVIDIA | {"mi300x"}, "pcie_replays", WARNING),
    (link_errors("crc", 2000), NVLINK4, "nvlink_crc_flit_errors", WARNING),
    (link_errors("replay", 2000), NVLINK4, "nvlink_replay_errors", WARNING),
    (link_errors("recovery", 1), NVLINK4, "nvlink_recovery_errors", WARNING),
    (link_errors("receive", 1), NVLINK5, "nvlink_rx_errors", WARNING),
    (link_errors("symbol", 1), NVLINK5, "nvlink_symbol_errors", WARNING),
    (link_errors("recovery", 1), NVLINK5, "nvlink_recoveries_successful", WARNING),
    (link_errors("failed_recovery", 1), NVLINK5, "nvlink_recoveries_failed", WARNING),
    (link_errors("correctable", 5), {"mi300x"}, "xgmi_correctable_errors", WARNING),
    # A Radeon's throttle bits are set while it idles, so they are not read.
    (once("thermal_slowdown"), EVERY - {"radeon"}, "slowdown", WARNING),
    (throttling_that_comes_and_goes, {"h100", "t4", "mi300x"}, "slowdown", WARNING),
    (once("power_brake"), NVIDIA, "slowdown", WARNING),
]
# fmt: on


@pytest.mark.parametrize("board", BOARDS)
def test_each_fault_that_a_board_can_have_is_one_page(watch, monkeypatch, board):
    node = watch(board, count=min(2, len(BOARDS[board].addresses))).node
    gpu, pages, expected = node.gpus[-1], [], []
    for inflict, boards, rule, response in FAULTS:
        if board in boards:
            gpu.replace()
            watched = WatchedNode(node.loaded(), monkeypatch).run(20)
            inflict(gpu, watched)
            pages.append(watched.pages())
            expected.append([(rule, str(gpu.index), *response)])
    assert pages == expected


def test_every_default_rule_on_a_field_has_a_fault_above():
    """Readings that freeze are no fault of a board, and no stand-in counts data CRC errors."""
    elsewhere = {"power_frozen", "energy_frozen", "nvlink_crc_data_errors"}
    on_fields = {rule.name for rule in DEFAULT_RULES if not rule.event}
    assert {rule for _, _, rule, _ in FAULTS} == on_fields - elsewhere


@pytest.mark.parametrize("board", ["h100", "t4", "mi300x"])
def test_readings_that_freeze_under_load_are_one_warning(watch, monkeypatch, board):
    watched = watch(board, count=1, prepare=lambda node: node.loaded()).run(20)
    monkeypatch.setattr(watched.node, "advance", lambda seconds: None)
    assert watched.run(700).pages() == [("energy_frozen", "0", *WARNING)]


@pytest.mark.parametrize("board", ["a100", "h100", "b200", "mi300x"])
def test_links_that_are_down_from_the_start_page_once_the_boot_cannot_explain_them(watch, board):
    watched = watch(board, prepare=lambda node: [gpu.links_down(4) for gpu in node.gpus]).run(290)
    assert watched.pages() == []
    assert "links are up" in watched.health.blind_spots()[0]
    [page] = watched.run(30).alerts
    assert (page.tags["rule"], page.tags["index"]) == ("link_down", "0")
    assert page.values["message"].endswith("(the same on GPUs 1, 2)")
    for gpu in watched.node.gpus:
        gpu.links_down(0)
    assert watched.run(50).firing() == watched.health.rule_engine.suppressed() == []


@pytest.mark.parametrize("up", [0, 14])
def test_dead_links_are_found_though_the_driver_counts_only_the_live_ones(watch, monkeypatch, up):
    def break_it(node):
        gpu, answers = node.gpus[0], node.gpus[0].answers
        monkeypatch.setattr(gpu, "answers", lambda: answers() | {"field 91": (0, up, UINT32)})
        gpu.links_down(18 - up)

    [page] = watch("h100", prepare=break_it).run(320).alerts
    assert f"only {up} of the GPU's 18 NVLink links" in page.values["message"]


def test_an_idle_h100_with_old_errors_dead_links_and_no_fabric_is_never_well(watch):
    def break_it(node):
        node.gpus[0].uncorrectable_errors(12).links_down(4).fabric_stuck()

    watched = watch("h100", prepare=break_it).run(10)
    assert watched.pages() == [("ecc_uncorrectable", "0", *WARNING_RESET)]
    assert watched.health.blind_spots()
    assert watched.run(310).pages()[1:] == [("fabric", "0", *REBOOT)]


def test_a_virtual_machine_with_one_gpu_of_an_hgx_board_has_no_links_to_miss(watch):
    watched = watch("h100", count=1, prepare=lambda node: node.gpus[0].links_down()).run(400)
    assert (watched.pages(), watched.health.blind_spots()) == ([], [])


@pytest.mark.parametrize("board", ["h100", "l40s", "mi300x"])
def test_a_link_that_is_narrow_from_the_start_is_found_by_its_peers(watch, board):
    watched = watch(board, prepare=lambda node: node.loaded().gpus[1].pcie(width=8)).run(60)
    assert watched.pages() == [("pcie_narrow", "1", *SUPPORT)]
    assert "other GPUs of its model have 16" in watched.alerts[0].values["message"]


def test_a_gpu_in_a_narrower_slot_than_its_peers_is_healthy(watch):
    def use_a_slot_of_8_lanes(node):
        gpu = node.loaded().gpus[1].pcie(width=8)
        port = (node.sysfs.devices / gpu.address).resolve().parent.name
        node.sysfs.write(port, "max_link_width", 8)

    assert watch("l40s", prepare=use_a_slot_of_8_lanes).run(120).pages() == []


def test_a_slots_best_outlasts_a_restart_and_clear_accepts_a_narrower_link(watch):
    watched = watch("t4", count=1, prepare=lambda node: node.loaded()).run(20)
    watched.node.gpus[0].pcie(width=4)
    watched.restart()
    assert watched.run(60).firing() == ["pcie_narrow"]
    watched.event("clear")
    watched.restart()
    assert watched.run(120).firing() == []
    watched.node.gpus[0].pcie(width=2)
    assert watched.run(60).firing() == ["pcie_narrow"]


def test_links_that_a_fabric_should_have_cannot_be_cleared(watch):
    watched = watch("h100").run(20)
    watched.node.gpus[1].links_down(2)
    watched.run(30).event("clear")
    assert watched.firing() == ["link_down"]


@pytest.mark.parametrize("board", ["a100", "h100", "b200"])
def test_a_reset_ends_what_it_mends(watch, board):
    watched = watch(board, prepare=lambda node: node.loaded()).run(600, every=100)
    watched.node.gpus[1].uncorrectable_errors(2).remap_pending().recovery_action(1)
    assert watched.run(30).pages() == [("ecc_uncorrectable", "1", *CRITICAL_RESET)]
    watched.node.gpus[1].reset()
    assert watched.run(30).firing() == watched.health.rule_engine.suppressed() == []
    assert len(watched.pages()) == 1


def test_a_link_that_takes_its_error_count_away_and_brings_it_back_adds_no_errors(watch):
    watched = watch("h100", prepare=lambda node: node.gpus[0].link_errors("recovery", 9, link=17))
    watched.run(20).node.gpus[0].links_down(1)
    counts = [watched.run(60).latest[0].values["nvlink_recovery_errors"]]
    watched.node.gpus[0].links_down(0)
    counts.append(watched.run(60).latest[0].values["nvlink_recovery_errors"])
    assert (counts, [page[0] for page in watched.pages()]) == ([9, 9], ["link_down"])


def test_a_healthy_h100_may_have_a_few_crc_errors(watch):
    watched = watch("h100", count=1)
    watched.run(300, each_poll=partial(watched.node.gpus[0].link_errors, "crc", 20))
    assert watched.pages() == []


@pytest.mark.parametrize("code", [amdsmi.NOT_SUPPORTED, amdsmi.BUSY])
@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_radeon_that_sleeps_is_up_and_idle(watch, code, from_the_start):
    watched = watch("radeon", 1, lambda node: from_the_start and node.gpus[0].asleep(code)).run(20)
    watched.node.gpus[0].asleep(code)
    values = watched.run(120).latest[0].values
    assert (values["up"], values["gpu_util_percent"], "power_watts" in values) == (1, 0, False)
    watched.node.loaded()
    assert "power_watts" in watched.run(10).latest[0].values
    assert watched.pages() == []


def test_an_mi100s_energy_is_given_only_while_its_counter_runs(watch):
    watched = watch("mi100", 1, lambda node: node.loaded()).run(400)
    assert "energy_joules" not in watched.latest[0].values
    watched.node.gpus[0].state.is_energy_stuck = False
    assert "energy_joules" in watched.run(10, every=2).latest[0].values
    assert watched.pages() == []


def test_the_errors_of_training_a_link_after_a_reboot_are_no_fault(watch):
    watched = watch("h100", count=1, prepare=lambda node: node.gpus[0].pcie_replays(-150)).run(20)
    watched.node.gpus[0].pcie_replays(150).link_errors("recovery", 1)
    watched.event("boot", boot_id="another")
    assert watched.run(60).pages() == []
