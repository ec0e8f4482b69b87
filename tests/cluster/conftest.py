"""Two hosts in network namespaces, a one-node Slurm and small disks, all made for the tests and removed after them."""

import os
import secrets
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.helpers import until

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=10
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def shell(line, *more):
    return subprocess.run([*line.split(), *map(str, more)], check=True, stdout=subprocess.PIPE, text=True).stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def undo():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def namespaces(undo):
    """Their names. They have the addresses 10.77.0.1 and 10.77.0.2 on `link0`, and reach only each other."""
    names = [f"ensbench{os.getpid()}{side}" for side in "ab"]
    for name in names:
        shell(f"ip netns add {name}")
        undo.callback(shell, f"ip netns delete {name}")
    shell(f"ip link add link0 netns {names[0]} type veth peer name link0 netns {names[1]}")
    for number, name in enumerate(names, 1):
        for step in (f"address add 10.77.0.{number}/24 dev link0", "link set link0 up", "link set lo up"):
            shell(f"ip -n {name} {step}")
    return names


@pytest.fixture
def disk(undo):
    """Mounts a disk of 3 MB on a folder."""

    def mount(folder):
        (path := Path(folder).absolute()).mkdir()
        shell("mount -t tmpfs -o size=3m tmpfs", path)
        undo.callback(shell, "umount --lazy", path)

    return mount


@pytest.fixture(scope="module")
def slurm():
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:

        def daemon(line):
            process = subprocess.Popen(line.split(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.terminate)

        folder = Path(stack.enter_context(TemporaryDirectory()))
        (folder / "key").write_bytes(secrets.token_bytes(128))
        (folder / "key").chmod(0o600)
        host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
        (folder / "slurm.conf").write_text(SLURM_CONF.format(host=host, ports=ports, folder=folder))
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = " ".join(f"--{kind}-file={folder}/munge.{kind}" for kind in ("pid", "seed", "log"))
        daemon(f"munged --foreground --force --socket={folder}/munge.socket --key-file={folder}/key {files}")
        until((folder / "munge.socket").exists)
        daemon("slurmctld -D")
        daemon("slurmd -D")
        until(lambda: "idle" in subprocess.run(["sinfo"], capture_output=True, text=True).stdout)
        yield
        shell("scancel --user=root")
        until(lambda: not shell("squeue --noheader"))
