"""A real Slurm cluster of two nodes with no route out, which runs the example's script. See `two_nodes.py`."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from two_nodes import HEAD, OTHER, connect, prepare, shell

SCRIPT = Path(__file__).parents[2] / "examples/slurm/train.sbatch"
CONFIG = f"""
ClusterName=test
SlurmctldHost=near({HEAD})
SlurmUser=root
StateSaveLocation=/mnt/state
SlurmdSpoolDir=/mnt/spool-%n
SlurmctldPidFile=/mnt/slurmctld.pid
SlurmdPidFile=/mnt/slurmd-%n.pid
ProctrackType=proctrack/pgid
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
AuthInfo=socket=/mnt/munge.socket,cred_expire=5
NodeName=near NodeAddr={HEAD} CPUs=1
NodeName=far NodeAddr={OTHER} CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "".join(path.read_text() for path in Path().glob("slurm-*.out"))
        time.sleep(0.2)
    return value


def start_slurm():
    prepare()
    shell("mkdir /mnt/state /mnt/tmp")
    Path("hosts").write_text(f"127.0.0.1 localhost\n{HEAD} near\n{OTHER} far\n")
    shell("mount --bind hosts /etc/hosts; hostname near")
    inside = connect()
    shell("mount -t tmpfs none /mnt/tmp", inside)
    os.environ["RAY_TMPDIR"] = "/mnt/tmp"
    Path("/mnt/slurm.conf").write_text(CONFIG)
    os.environ.update(SLURM_CONF="/mnt/slurm.conf", PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    shell("mungekey --create --keyfile=/mnt/munge.key")
    files = " ".join(f"--{name}-file=/mnt/munge.{name}" for name in ("key", "pid", "log", "seed"))
    shell(f"munged --force --socket=/mnt/munge.socket {files}; slurmctld -L $PWD/slurmctld.log")
    shell("slurmd -N near -L $PWD/near.log")
    shell("unshare --uts sh -ec 'hostname far; slurmd -N far -L $PWD/far.log'", inside)
    until(lambda: output("sinfo", "-h", "-o", "%T %D") == "idle 2", 30)


def job_field(job, name):
    return re.search(rf"\b{name}=(\S+)", output("scontrol", "show", "job", job))[1]


def job_processes():
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if "SLURM_JOB_ID" in process.environ() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def main():
    """The run's callback holds it at one step for each argument, which names the way to stop it there."""
    start_slurm()
    job = output("sbatch", "--parsable", "--nodes=2", str(SCRIPT), "recipe.json")
    stops = {
        "warning": lambda: shell(f"scancel --batch --signal=USR1 {job}"),
        "grace": lambda: shell(f"scancel --signal=TERM {job}"),
        "preemption": lambda: shell(f"scontrol requeue {job}"),
        "everyone": lambda: [process.send_signal(signal.SIGTERM) for process in job_processes()],
        "cancel": lambda: shell(f"scancel {job}"),
    }
    found = {}
    for number, name in enumerate(sys.argv[1:], 1):
        until(Path(f"paused-{number}").exists)
        stops[name]()
        until(lambda job=job: job_field(job, "JobState") in ("PENDING", "CANCELLED", "FAILED", "COMPLETED"))
        summary = json.loads(Path("run/summary.json").read_bytes())
        found[name] = [job_field(job, "JobState"), summary["status"], summary["steps"]]
        print(name, found[name], flush=True)
        if found[name][0] == "PENDING":
            shell(f"scontrol update JobId={job} StartTime=now+6")  # Slurm would otherwise wait for two minutes.
        else:
            job = output("sbatch", "--parsable", "--nodes=2", str(SCRIPT), "recipe.json")
    until(lambda: job_field(job, "JobState") in ("COMPLETED", "FAILED"))
    found["end"] = job_field(job, "JobState")
    until(lambda: not job_processes(), 40)
    Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
