"""What the answers of the stand-in's nvml_details.py come to, by nvml.h's ids and DCGM's forms."""

_ECC_BY_FIELD_ID = ("l1", "l2", "dram", "register", "texture")
_NVLINK = {"ecc_errors": 160, "tx_packets": 201, "rx_packets": 203, "malformed_packets": 206}
_NVLINK |= {"overrun_packets": 207, "remote_errors": 209, "header_errors": 210}
_NVLINK |= {"integrity_errors": 211, "tx_discards": 212, "recoveries": 215, "effective_errors": 219}

NVIDIA_DETAILS = {
    "bar1_total_bytes": 137_438_953_472,
    "bar1_used_bytes": 3_145_728,
    "bar1_free_bytes": 137_435_807_744,
    "video_clock_mhz": 1755,
    "sm_application_clock_mhz": 1000,
    "memory_application_clock_mhz": 1002,
    "sm_max_clock_mhz": 2001,
    "memory_max_clock_mhz": 2002,
    "video_max_clock_mhz": 2003,
    "auto_boost_enabled": 1,
    "memory_max_operating_temperature_celsius": 95.0,
    "max_operating_temperature_celsius": 87.0,
    "shutdown_temperature_celsius": 95.0,
    "temperature_margin_celsius": 20.0,
    "power_limit_lowest_watts": 200.0,
    "power_limit_highest_watts": 710.0,
    "power_limit_default_watts": 690.0,
    "application_clock_throttle_seconds": 80.25,
    "base_clock_throttle_seconds": 81.25,
    "ecc_enabled": 1,
    "ecc_enabled_pending": 1,
    **{
        f"ecc_{location}_{kind}_errors": first + 2 * place
        for place, location in enumerate(_ECC_BY_FIELD_ID)
        for kind, first in (
            ("correctable", 1007),
            ("uncorrectable", 1008),
            ("correctable_lifetime", 1018),
            ("uncorrectable_lifetime", 1019),
        )
    },
    **{
        f"ecc_{location}_{kind}_errors": first + number
        for location, number in (("shared", 5), ("cbu", 6), ("sram", 7))
        for kind, first in (
            ("correctable", 9000),
            ("uncorrectable", 9100),
            ("correctable_lifetime", 9010),
            ("uncorrectable_lifetime", 9110),
        )
    },
    "remap_max_spare_banks": 2550,
    "remap_high_spare_banks": 4,
    "remap_partial_spare_banks": 3,
    "remap_low_spare_banks": 2,
    "remap_none_spare_banks": 1,
    "pcie_correctable_errors": 1173,
    **{f"nvlink_{name}": 1000 + field_id for name, field_id in _NVLINK.items()},
    "nvlink_effective_bit_error_code": 780,
    "nvlink_effective_bit_error_percent": 3e-10,
    "nvlink_symbol_bit_error_code": 4095,
    "nvlink_symbol_bit_error_percent": 15e-253,
    **{f"nvlink_fec_bin_{n}_blocks": 1235 + n for n in range(16)},
    "c2c_links": 10,
    "c2c_link_active": 1,
    "c2c_link_peak_bytes_per_second": 44.712e9,
    "c2c_link_low_power": 0,
    "c2c_crc_errors": 1231,
    "c2c_replays": 1232,
    "c2c_repeated_replays": 1233,
    "fabric_cluster_uuid": "00000000-0000-0000-0000-000000000000",
    "fabric_clique_id": 0,
    "fabric_health_verdict": 1,
    "platform_guid": "0x00abcd0000ef0012",
    "chassis_serial": "1820425190259",
    "chassis_slot": 26,
    "tray_index": 16,
    "tray_host_id": 1,
    "nvlink_peer_type": 0,
    "module_id": 4,
    "compute_mode": 2,
    "virtualization_mode": 1,
    "confidential_computing_enabled": 0,
    "profiling_supported": 1,
    "mig_max_instances": 0,
    "nvml_index": 0,
    "minor_number": 2,
    "pci_combined_id": 0x233010DE,
    "pci_subsystem_id": 0x16C110DE,
    "cuda_driver_version": 12080,
    "cuda_compute_capability": 524_297,
    "inforom_checksum": 0xC0FFEE,
    **{f"cpu_affinity_{n}": word for n, word in enumerate((-1, 255, 0, 0))},
    **{f"memory_affinity_{n}": word for n, word in enumerate((2, 0, 0, 0))},
}
NEED_A_NEWER_DRIVER = {
    f"{cause}_throttle_seconds" for cause in ("sw_thermal", "hw_thermal", "hw_power_brake")
}
