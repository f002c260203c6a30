"""A throwaway machine for the deployment benchmarks: a real systemd in namespaces, on an ext4 disk of its own.

It needs root. It has its own users, units and loopback network, sees /sys read-only, and cannot set the clock.
"""

import fcntl
import os
import struct
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

_EXT4_IOC_SHUTDOWN = 0x8004587D
_NO_LOG_FLUSH = 2  # as xfstests cuts the power: what is not on the disk is lost
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "container": "other", "LANG": "C.UTF-8"}
_MASKED = ("systemd-timesyncd", "systemd-sysctl", "systemd-binfmt", "systemd-logind", "console-getty", "systemd-pstore")
_ENTER = 'echo $$ >"$1/cgroup.procs" && shift && exec unshare --mount --pid --fork --net --uts --ipc --cgroup "$@"'
_BOOT = """
set -e
mount -o loop "$1" "$2" && cd "$2"
mount -t proc proc proc && mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys && mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs dev && mount -t tmpfs -o mode=755 tmpfs run
for name in null zero full random urandom; do touch dev/$name && mount --bind /dev/$name dev/$name; done
mount --bind -o ro "$3" mnt
pivot_root . media && umount --lazy /media && mount --make-rshared /
exec setpriv --bounding-set=-sys_time,-sys_module,-sys_boot,-sys_rawio,-mknod,-syslog /lib/systemd/systemd
"""


def wait_until(condition: Callable[[], object], what: str, seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s for {what}.")
        time.sleep(0.25)


class Container:
    """A machine whose disk is a copy of `rootfs`, and which sees the folder `shared` as /mnt."""

    def __init__(self, rootfs: Path, work: Path, shared: Path) -> None:
        self._disk = work / "disk.img"
        self._mount_point = work / "disk"
        self._shared = shared
        self._mount_point.mkdir()
        subprocess.run(["mkfs.ext4", "-q", "-d", rootfs, self._disk, "6G"], check=True, capture_output=True)
        unified = next(part.mountpoint for part in psutil.disk_partitions(all=True) if part.fstype == "cgroup2")
        self._cgroup = Path(unified, f"dsa-edge-benchmark-{os.getpid()}")
        self._outer: psutil.Popen | None = None

    def boot(self) -> None:
        self._cgroup.mkdir()
        masks = " ".join(f"systemd.mask={name}.service" for name in _MASKED)
        words = ["sh", "-c", _BOOT.rstrip() + f" {masks}", "boot", self._disk, self._mount_point, self._shared]
        self._outer = outer = psutil.Popen(
            ["sh", "-c", _ENTER, "enter", self._cgroup, *words], env=_ENVIRONMENT, stdin=subprocess.DEVNULL
        )
        wait_until(lambda: outer.poll() is not None or any(c.name() == "systemd" for c in outer.children()), "systemd")
        self._init = outer.children()[0]
        wait_until(lambda: self.run("systemctl", "is-active", "basic.target").returncode == 0, "the boot")

    def path(self, name: str) -> Path:
        """Returns the host's path to a file of the machine. An absolute link in `name` would lead out of it."""
        return Path(f"/proc/{self._init.pid}/root", name.lstrip("/"))

    def start(self, *words: str) -> "subprocess.Popen[str]":
        enter = ["nsenter", f"--target={self._init.pid}", "--all", "--root", "--wd"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([*enter, *words], env=_ENVIRONMENT, text=True, **pipes)

    def run(self, *words: str) -> "subprocess.CompletedProcess[str]":
        process = self.start(*words)
        said = process.communicate(timeout=900)[0]
        return subprocess.CompletedProcess(words, process.returncode, said.strip())

    def must(self, *words: str) -> str:
        result = self.run(*words)
        if result.returncode:
            raise RuntimeError(f"{' '.join(words)[:200]} exited {result.returncode}:\n{result.stdout}")
        return result.stdout

    def cut_power(self) -> None:
        """Stops all writes to the disk, and kills every process. The machine may be booted again."""
        if self._outer and self._outer.poll() is None:
            disk = os.open(self.path("/"), os.O_RDONLY)
            try:
                if os.fstat(disk).st_dev not in self._loop_devices():
                    raise RuntimeError("The machine's root is not its own disk.")
                fcntl.ioctl(disk, _EXT4_IOC_SHUTDOWN, struct.pack("I", _NO_LOG_FLUSH))
            finally:
                os.close(disk)
                self._init.kill()
            self._outer.wait()
        wait_until(lambda: not self._loop_devices(), "the disk to be let go")
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            Path(folder).rmdir()

    def _loop_devices(self) -> list[int]:
        words = ["losetup", "--associated", self._disk, "--noheadings", "--output", "MAJ:MIN"]
        return [os.makedev(*map(int, pair.split(":"))) for pair in subprocess.check_output(words, text=True).split()]
