"""Kernel log lines, made up after the drivers' formats."""

UUID = "GPU-0b5d1c2e-7a41-4f03-9d68-3c1e5f7a9b20"


def xid(code, address="0000:1a:00", text="pid=41, name=python, Ch 00000008"):
    return f"NVRM: Xid (PCI:{address}): {code}, {text}"


def append(path, *lines):
    with path.open("a") as file:
        file.writelines(f"{line}\n" for line in lines)
