"""Several hosts on one machine. Each has its own network, host name and /dev/shm, and they share a switch.

They are reached by a stand-in for ssh, which like the real one passes on no environment, is no ancestor of
the remote command, and does not end it by ending.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess

import pytest

NAMES = ("node0", "node1", "node2")
SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
pid=$(cat "{folder}/$1.pid" 2>/dev/null) || {{ echo "ssh: Could not resolve hostname $1" >&2; exit 255; }}
[ -e "{folder}/$1.off" ] && {{ echo "ssh: connect to host $1: No route to host" >&2; exit 255; }}
off="{folder}/$1.off"
shift
exec 4>&1
status=$(setsid --fork sh -c '"$@" 3>&- 4>&-; echo $? >&3' sshd \
    env -i HOME="$HOME" PATH="{folder}/bin:/usr/bin:/bin" HPSEARCH_TEST_JOB="$HPSEARCH_TEST_JOB" \
    nsenter -t "$pid" -n -u -m sh -c "$*" 3>&1 >&4)
while [ -e "$off" ]; do sleep 0.1; done
exit ${{status:-255}}
"""


def need(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class Hosts:
    """`private` is a folder that only the host "node0" sees the contents of."""

    def __init__(self, folder):
        need(os.geteuid() == 0 and shutil.which("ip"), "network namespaces need root and iproute2")
        self._folder = folder
        self._holders = {}
        self.private = folder / "private"
        self.private.mkdir()
        (folder / "bin").mkdir()
        (folder / "bin/ssh").write_text(SSH.format(folder=folder))
        (folder / "bin/ssh").chmod(0o755)
        lines = [f"10.77.0.{number} {name}\n" for number, name in enumerate(NAMES, 1)]
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))
        self.env = {
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "HYDRA_LAUNCHER_EXEC": str(folder / "bin/ssh"),
            "TMPDIR": str(self.private),
            # UCX tells hosts apart by the kernel's boot id, which these share.
            "UCX_TLS": "tcp,self",
        }

    def __enter__(self):
        switch = self._hold("switch")
        self._shell("switch", "ip link add switch type bridge; ip link set switch up")
        for number, name in enumerate(NAMES, 1):
            self._hold(name)
            self._shell(
                name,
                f"""hostname {name}; mount --bind {self._folder}/hosts /etc/hosts; mount -t tmpfs shm /dev/shm
                mount -t sysfs sysfs /sys
                [ {name} = node0 ] || mount -t tmpfs private {self.private}
                ip link add eth0 type veth peer name {name} netns {switch}
                ip address add 10.77.0.{number}/24 dev eth0; ip link set eth0 up; ip link set lo up""",
            )
            self._shell("switch", f"ip link set {name} master switch up")
        return self

    def __exit__(self, *_):
        for holder in self._holders.values():
            holder.communicate()

    def _hold(self, name):
        # The namespaces last as long as this `cat`, which ends with its input, so also when pytest is killed.
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
        holder = self._holders[name] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        need(holder.stdout.readline(), "this machine does not allow network namespaces")
        (self._folder / f"{name}.pid").write_text(str(holder.pid))
        return holder.pid

    def _shell(self, name, script):
        subprocess.run([*self.on(name), "sh", "-ec", script], check=True, timeout=30)

    def on(self, name, cwd="/"):
        """The words that run a command on a host."""
        return ["nsenter", "-t", str(self._holders[name].pid), "-n", "-u", "-m", "env", "-C", str(cwd)]

    @contextlib.contextmanager
    def network_of(self, name):
        """Puts this thread, and the processes that it starts, on a host's network."""
        setns = ctypes.CDLL(None).setns
        with (
            open("/proc/thread-self/ns/net") as ours,
            open(f"/proc/{self._holders[name].pid}/ns/net") as theirs,
        ):
            assert setns(theirs.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(ours.fileno(), 0) == 0

    @contextlib.contextmanager
    def unplugged(self, name):
        """Packets to and from the host vanish, as when it loses power or its cable."""
        self._shell("switch", f"ip link set {name} nomaster")
        (self._folder / f"{name}.off").touch()
        try:
            yield
        finally:
            (self._folder / f"{name}.off").unlink()
            self._shell("switch", f"ip link set {name} master switch")
            for host in NAMES:
                self._shell(host, "ip neighbour flush all")
