"""A private one-node Slurm cluster without accounting, whose daemons listen on loopback."""

import contextlib
import ipaddress
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

PROGRAMS = (
    "munged", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "sinfo", "scancel", "scontrol",
    "setpriv", "ss",
)  # fmt: skip
SEARCH_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
TIMEOUT_SECONDS = 120
# The node has two CPUs. A job in partition `urgent` preempts those in `main` without a requeue.
CONFIGURATION = """
ClusterName=test
SlurmctldHost={hostname}({address})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
PlugStackConfig={directory}/plugstack.conf
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MessageTimeout=60
SlurmdParameters=config_overrides
NodeName=node1 NodeHostname={hostname} NodeAddr={address} CPUs=2 RealMemory=16000
PartitionName=main Nodes=node1 Default=YES PriorityTier=1 State=UP
PartitionName=urgent Nodes=node1 PriorityTier=2 State=UP
"""


def get_unavailable_reason():
    """Return why the cluster cannot start here, or None."""
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=SEARCH_PATH)]:
        packages = "slurmctld, slurmd, slurm-client, munge and iproute2"
        return f"{', '.join(missing)} not found; install {packages}"
    if os.geteuid():
        return "slurmd needs root"
    if not ipaddress.ip_address(address := get_host_address()).is_loopback:
        return f"Slurm binds to the address of the hostname, and {address} is not loopback"
    return None


def get_host_address():
    """Return the IP address that the hostname resolves to."""
    return socket.gethostbyname(socket.gethostname())


def find_free_ports(count):
    """Return `count` distinct unused TCP ports on the host address."""
    with contextlib.ExitStack() as stack:
        servers = [socket.create_server((get_host_address(), 0)) for _ in range(count)]
        return [stack.enter_context(server).getsockname()[1] for server in servers]


class SlurmCluster:
    """The munged, slurmctld and slurmd daemons, with all their files in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.config_path = directory / "slurm.conf"
        self._daemons = []
        self._environment = {"PATH": SEARCH_PATH, "SLURM_CONF": str(self.config_path)}

    def start(self):
        """Start the daemons and wait until the node is idle."""
        directory = self.directory
        controller_port, node_port = find_free_ports(2)
        self.config_path.write_text(
            CONFIGURATION.format(
                directory=directory,
                hostname=socket.gethostname().partition(".")[0],
                address=get_host_address(),
                controller_port=controller_port,
                node_port=node_port,
            )
        )
        for name in ("state", "spool"):
            (directory / name).mkdir()
        (key_path := directory / "munge.key").touch(0o600)
        key_path.write_bytes(os.urandom(128))
        file_options = (
            f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")
        )
        self._start_daemon("munged", "-F", f"--socket={directory}/munge.socket", *file_options)
        self._wait_until((directory / "munge.socket").exists)
        self._start_daemon("slurmctld", "-D")
        self._wait_until(self.list_listening_addresses)
        self._start_daemon("slurmd", "-D", "-N", "node1")
        self._wait_until(
            lambda: self.run_command("sinfo", "-h", "-p", "main", "-o", "%t") == "idle"
        )
        expected = {f"{get_host_address()}:{port}" for port in (controller_port, node_port)}
        assert self.list_listening_addresses() == expected

    def run_command(self, *arguments):
        """Run a client command against this cluster and return its output."""
        return subprocess.check_output(
            arguments, env=self._environment, cwd=self.directory, text=True, timeout=TIMEOUT_SECONDS
        ).strip()

    def get_state(self, job_id):
        """Return the job's state, such as RUNNING."""
        return self.run_command(
            "squeue", "-h", "-r", "--states=all", f"--jobs={job_id}", "--format=%T"
        )

    def cancel_all_jobs(self):
        """Cancel all jobs and wait until the queue is empty."""
        if job_ids := self.run_command("squeue", "-h", "--format=%F").split():
            self.run_command("scancel", "--quiet", *job_ids)
        self._wait_until(lambda: not self.run_command("squeue", "-h"))

    def list_process_ids(self):
        """Return the PIDs of daemons and jobs. slurmstepd detaches, but keeps its environment."""
        daemon_ids = {daemon.pid for daemon in self._daemons if daemon.poll() is None}
        marker, process_ids = f"SLURM_CONF={self.config_path}".encode(), set()
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                has_marker = marker in (path / "environ").read_bytes().split(b"\0")
                if has_marker or (path / "cwd").readlink().is_relative_to(self.directory):
                    process_ids.add(int(path.name))
        return (process_ids | daemon_ids) - {os.getpid()}

    def list_listening_addresses(self):
        """Return each `host:port` on which a process of the cluster listens."""
        process_ids = self.list_process_ids()
        return {
            line.split()[3]
            for line in self.run_command("ss", "-Hltnp").splitlines()
            if process_ids.intersection(map(int, re.findall(r"pid=(\d+)", line)))
        }

    def stop(self):
        """Kill all processes of the cluster."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while process_ids := self.list_process_ids():
            assert time.monotonic() < deadline, f"processes {process_ids} survived SIGKILL"
            for process_id in process_ids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process_id, signal.SIGKILL)
            time.sleep(0.05)

    def _start_daemon(self, *arguments):
        with (self.directory / f"{arguments[0]}.log").open("w") as log:
            daemon = subprocess.Popen(
                [
                    "setpriv",
                    "--pdeathsig=KILL",
                    *arguments,
                ],  # in case pytest is killed with SIGKILL
                env=self._environment,
                cwd=self.directory,
                stdout=log,
                stderr=log,
            )
        self._daemons.append(daemon)

    def _wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            are_alive = all(daemon.poll() is None for daemon in self._daemons)
            assert are_alive and time.monotonic() < deadline, self.read_logs()
            time.sleep(0.1)

    def read_logs(self):
        """Return the last 3,000 characters of each daemon's log."""
        return "\n".join(path.read_text()[-3000:] for path in self.directory.glob("*.log"))


@contextlib.contextmanager
def run_cluster():
    """Yield a running cluster in a temporary directory, and stop it on exit."""
    # Not pytest's directory: a socket's path is limited to 107 bytes, and munged requires that all
    # users can traverse it.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as directory:
        Path(directory).chmod(0o711)
        cluster = SlurmCluster(Path(directory))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
