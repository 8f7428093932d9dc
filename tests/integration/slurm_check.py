"""Runs example/slurm.sh on a two-node Slurm cluster on loopback.

Usage, as root on Debian: `python -m tests.integration.slurm_check`.

The job receives the time-limit signal, saves, is requeued and resumes. Its losses and weights must
equal those of an uninterrupted job.
"""

import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.support import runs, tiny
from tests.support.ranks import count_steps, find_free_port, wait_until

SCRIPT_PATH = Path(__file__).parents[2] / "example" / "slurm.sh"
NODE_NAMES = ("node1", "node2")
STEP_COUNT = 60
# Longer than torchrun's default shutdown timeout of 30 s.
SAVE_DELAY_SECONDS = 35
SLURM_CONFIG = """\
ClusterName=check
SlurmctldHost={hostname}(127.0.0.1)
SlurmctldPort={controller_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
SlurmdSpoolDir={directory}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
GresTypes=gpu
SchedulerParameters=sched_interval=2,batch_sched_delay=0
ReturnToService=2
{nodes}
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def run_command(*arguments):
    return subprocess.check_output(list(map(str, arguments)), text=True, timeout=60).strip()


def install_slurm():
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        subprocess.check_call(["apt-get", "update", "-qq"])
        subprocess.check_call(
            ["apt-get", "install", "-y", "--no-install-recommends", "slurm-wlm", "munge"],
            env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
        )


@contextmanager
def start_daemon(log_path, *arguments):
    with log_path.open("w") as log, psutil.Popen(arguments, stdout=log, stderr=log) as daemon:
        try:
            yield
        finally:
            daemon.terminate()
            _, still_running = psutil.wait_procs([daemon], timeout=20)
            if still_running:
                daemon.kill()


@contextmanager
def start_cluster(directory):
    hostname = socket.gethostname().split(".")[0]
    nodes = "\n".join(
        f"NodeName={name} NodeHostname={hostname} NodeAddr=127.0.0.1 Port={find_free_port()}"
        for name in NODE_NAMES
    )
    config_path = directory / "slurm.conf"
    config_path.write_text(
        SLURM_CONFIG.format(
            hostname=hostname, controller_port=find_free_port(), directory=directory, nodes=nodes
        )
    )
    os.environ["SLURM_CONF"] = str(config_path)
    for name in ("state", *NODE_NAMES):
        (directory / name).mkdir()
    run_command("mungekey", "--create", f"--keyfile={directory}/munge.key")
    munge_options = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
    munge_options += ["--foreground", f"--socket={directory}/munge.socket"]
    with ExitStack() as stack:
        stack.enter_context(start_daemon(directory / "munged.log", "munged", *munge_options))
        wait_until((directory / "munge.socket").exists, timeout=20)
        stack.enter_context(start_daemon(directory / "slurmctld.log", "slurmctld", "-D"))
        for name in NODE_NAMES:
            stack.enter_context(start_daemon(directory / f"{name}.log", "slurmd", "-D", "-N", name))
        wait_until(lambda: run_command("sinfo", "-h", "-o", "%D %t") == "2 idle", interval=1)
        stack.callback(cancel_jobs)
        yield


def cancel_jobs():
    run_command("scancel", "--partition=main")
    wait_until(lambda: not run_command("squeue", "--noheader"), interval=1)


def submit_job(config_path, run_dir):
    os.environ.update(NPROC_PER_NODE="1", RDZV_PORT=str(find_free_port()))
    options = ["--parsable", "--gpus-per-node=0", f"--output={run_dir}.log"]
    return run_command("sbatch", *options, SCRIPT_PATH, config_path, f"run_dir={run_dir}")


def get_job_field(job_id, name):
    return re.search(rf"\b{name}=(\S+)", run_command("scontrol", "show", "job", job_id))[1]


def wait_for_completion(job_id):
    active_states = ("PENDING", "RUNNING", "COMPLETING")
    wait_until(lambda: get_job_field(job_id, "JobState") not in active_states, 400, interval=1)
    assert get_job_field(job_id, "JobState") == "COMPLETED"


def find_workers(run_dir):
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if f"run_dir={run_dir}" in (process.info["cmdline"] or [])
        and "LOCAL_RANK" in (process.info["environ"] or {})
    ]


def run_interrupted_job(config_path, run_dir):
    start_time = time.monotonic()
    job_id = submit_job(config_path, run_dir)
    wait_until(lambda: count_steps(run_dir) >= 5)
    # Suspended workers use no CPU until the signal, and then simulate a slow save.
    workers = find_workers(run_dir)
    assert len(workers) == len(NODE_NAMES)
    for worker in workers:
        worker.suspend()
    # The script requests its signal 2 minutes before the time limit.
    time_limit_minutes = math.ceil((time.monotonic() - start_time) / 60) + 2
    run_command("scontrol", "update", f"JobId={job_id}", f"TimeLimit={time_limit_minutes}")
    log_path = run_dir.with_suffix(".log")
    wait_until(lambda: log_path.read_text().count("death signal") >= len(workers), interval=1)
    time.sleep(SAVE_DELAY_SECONDS)
    for worker in workers:
        assert worker.is_running(), "torchrun killed a worker before it saved"
        assert worker.status() == psutil.STATUS_STOPPED
        worker.resume()
    wait_until(lambda: get_job_field(job_id, "Restarts") == "1", interval=1)
    [saved_step] = runs.list_saved_steps(run_dir)
    assert 5 <= saved_step < STEP_COUNT
    run_command("scontrol", "update", f"JobId={job_id}", "TimeLimit=60")
    wait_for_completion(job_id)
    assert log_path.read_text().count("Finished at step") == 1
    assert re.search(rf"(?i)resum.*\b0*{saved_step}\b", log_path.read_text())
    return saved_step


def check_requeue(directory):
    model_directory = tiny.save_model(directory / "model", "llama")
    train_path = tiny.write_rows(directory / "train.jsonl", tiny.make_chats(24))
    eval_path = tiny.write_rows(directory / "eval.jsonl", tiny.make_chats(5, seed=1))
    config = tiny.make_config(model_directory, train_path, eval_path, directory / "unused")
    config_path = directory / "config.yaml"
    config_path.write_text(json.dumps(config | {"max_steps": STEP_COUNT}))
    run_dir = directory / "interrupted"
    expected_run_dir = directory / "uninterrupted"
    saved_step = run_interrupted_job(config_path, run_dir)
    wait_for_completion(submit_job(config_path, expected_run_dir))
    assert runs.read_column(run_dir, "step") == list(range(1, STEP_COUNT + 1))
    assert runs.read_column(run_dir) == runs.read_column(expected_run_dir)
    checkpoint = f"checkpoints/checkpoint_{STEP_COUNT:06d}"
    weights = [runs.load_saved_weights(path / checkpoint) for path in (run_dir, expected_run_dir)]
    assert runs.compute_relative_error(*weights) == 0
    print(
        f"{run_command('sbatch', '--version')}, {len(NODE_NAMES)} nodes: saved step {saved_step} "
        f"{SAVE_DELAY_SECONDS} s after the time-limit signal, requeued and resumed. All "
        f"{STEP_COUNT} losses and the final weights equal those of the uninterrupted job."
    )


def main():
    if os.geteuid() != 0:
        sys.exit("tests.integration.slurm_check must run as root, because it starts slurmd.")
    install_slurm()
    with tempfile.TemporaryDirectory(prefix="slurm-check-") as name:
        directory = Path(name)
        directory.chmod(0o755)  # munged requires a world-searchable socket directory.
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", XDG_CACHE_HOME=name)
        try:
            with start_cluster(directory):
                check_requeue(directory)
        except BaseException:
            for log_path in sorted(directory.glob("*.log")):
                print(f"--- {log_path.name}\n{log_path.read_text()[-4000:]}", file=sys.stderr)
            raise


if __name__ == "__main__":
    main()
