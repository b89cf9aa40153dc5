"""Two hosts for Open MPI, as network namespaces on a veth pair. Needs root and iproute2."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ADDRESSES = ("192.0.2.1", "192.0.2.2")

# Replaces ssh. Each host gets a separate name, cache and processor.
AGENT = """#!/bin/sh
n=${{1##*.}}; shift
export FLCNN_CACHE={directory}/cache-$n FLCNN_CACHE_LIMIT=20G
exec ip netns exec {prefix}$n taskset -c $((n - 1)) unshare --uts sh -c "hostname host$n; $*"
"""


def run_command(line: str) -> str:
    return subprocess.run(line.split(), check=True, capture_output=True, text=True).stdout


@dataclass
class Hosts:
    prefix: str
    agent: Path

    def build_mpirun_command(self) -> list[str]:
        """Returns the launcher arguments that start one rank per host."""
        options = f"--mca plm_rsh_agent {self.agent} --mca pml ob1 --mca btl self,tcp"
        line = f"mpirun --allow-run-as-root --bind-to none {options} --host {','.join(ADDRESSES)}"
        return [str(self.agent), ADDRESSES[0], *line.split()]

    def read_sent_bytes(self, host: int) -> int:
        counter = "/sys/class/net/veth0/statistics/tx_bytes"
        return int(run_command(f"ip netns exec {self.prefix}{host} cat {counter}"))

    def list_rank_pids(self, host: int) -> list[int]:
        """Returns the IDs of the flcnn processes on host 1 or 2."""
        pids = map(int, run_command(f"ip netns pids {self.prefix}{host}").split())
        return [pid for pid in pids if Path(f"/proc/{pid}/comm").read_text() == "flcnn\n"]


@contextmanager
def create_two_hosts(directory: Path) -> Iterator[Hosts]:
    hosts = Hosts(f"flcnn-{os.getpid()}-", directory / "agent")
    hosts.agent.write_text(AGENT.format(directory=directory, prefix=hosts.prefix))
    hosts.agent.chmod(0o755)
    names = [f"{hosts.prefix}{host}" for host in (1, 2)]
    try:
        for name in names:
            run_command(f"ip netns add {name}")
        run_command(
            f"ip link add veth0 netns {names[0]} type veth peer name veth0 netns {names[1]}"
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            run_command(f"ip -n {name} address add {address}/24 dev veth0")
            run_command(f"ip -n {name} link set veth0 up")
            run_command(f"ip -n {name} link set lo up")
        yield hosts
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)
