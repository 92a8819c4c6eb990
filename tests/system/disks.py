"""A disk that can be filled."""

import contextlib
import resource
import subprocess


class SmallDisk:
    """A tmpfs for root. For anyone else, the agent may not write past a file's first byte."""

    def __init__(self, folder, megabytes):
        folder.mkdir()
        self.folder = folder
        self.is_real = self._run("mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "none")

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        if self.is_real:
            self._run("umount", "--lazy")

    def fill(self, pid):
        if not self.is_real:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
            return
        with (self.folder / "ballast").open("ab", 0) as ballast, contextlib.suppress(OSError):
            while True:
                ballast.write(bytes(1 << 20))

    def free(self, pid):
        (self.folder / "ballast").unlink(missing_ok=True)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    def remount(self, mode):
        assert self._run("mount", "-o", f"remount,{mode}")

    def _run(self, *command):
        with contextlib.suppress(FileNotFoundError):
            return subprocess.run([*command, self.folder], capture_output=True).returncode == 0
        return False
