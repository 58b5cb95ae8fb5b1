"""Starts two ranks with `torchrun`: on one host, or on two that are network namespaces joined by a veth pair."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.files import CHECKOUT
from bench.process import ProcessError

ADDRESSES = ("10.213.0.1", "10.213.0.2")
INTERFACE = "link0"
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")

# For each host: the command before `torchrun`'s script, and the interface for Gloo.
Hosts = list[tuple[list[str], str]]
LOOPBACK: Hosts = [([*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"], "lo")]


class NoNamespaces(Exception):
    pass


def _ip(*words: str) -> None:
    done = subprocess.run(["ip", *words], capture_output=True, text=True)
    if done.returncode:
        raise NoNamespaces(f"`ip {' '.join(words)}` failed, as it does without root: {done.stderr.strip()}")


@contextlib.contextmanager
def two_hosts(megabits: int | None) -> Iterator[Hosts]:
    """They reach only each other, at so many megabits a second each way, or as quickly as the kernel copies."""
    names = [f"fusee-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            _ip("netns", "add", name)
            cleanup.callback(_ip, "netns", "delete", name)
        _ip("link", "add", INTERFACE, "netns", names[0], "type", "veth", "peer", INTERFACE, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip("-n", name, "address", "add", f"{address}/30", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                _ip("-n", name, "link", "set", interface, "up")
            if megabits:
                shape = f"tc qdisc add dev {INTERFACE} root tbf rate {megabits}mbit burst 128kb latency 200ms"
                _ip("netns", "exec", name, *shape.split())
        torchrun = [*TORCHRUN, "--nnodes=2", "--nproc-per-node=1", f"--master-addr={ADDRESSES[0]}"]
        yield [
            (["ip", "netns", "exec", name, *torchrun, f"--node-rank={rank}"], INTERFACE)
            for rank, name in enumerate(names)
        ]


def launch(hosts: Hosts, script: Sequence[str], log: Path, **environment: str) -> str:
    """What the ranks print."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"} | environment
    with log.open("w") as errors, contextlib.ExitStack() as cleanup:
        processes = []
        for command, interface in hosts:
            own = environment | {"GLOO_SOCKET_IFNAME": interface}
            processes.append(
                subprocess.Popen(
                    [*command, *script], cwd=CHECKOUT, env=own, stdout=subprocess.PIPE, stderr=errors, text=True
                )
            )
            cleanup.callback(processes[-1].terminate)
        printed = ""
        for process in processes:
            printed += process.communicate()[0]
            if process.returncode:
                raise ProcessError(process.returncode, log)
    return printed
