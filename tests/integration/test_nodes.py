"""Multi-node jobs as two torchrun agents on loopback, and the launcher's signal handling."""

import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import finetune
from finetune.core.distributed import initialize_distributed
from tests.support import runs
from tests.support.ranks import count_steps, find_free_port, run_on_ranks, skip_on_gpu, wait_until

FINETUNE_COMMAND = [sys.executable, "-P", "-m", "finetune"]
STEP_COUNT = 20


@pytest.fixture
def start_process(monkeypatch):
    """Return a function that starts a process. Teardown kills the process and its children."""
    skip_on_gpu()
    monkeypatch.setenv("PYTHONPATH", str(Path(finetune.__file__).parents[1]))
    processes = []

    def start(*arguments):
        processes.append(psutil.Popen(list(map(str, arguments))))
        return processes[-1]

    yield start
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            kill_process_tree(process)


def kill_process_tree(process):
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


class TwoNodeJob:
    """Two torchrun agents with one worker each. The agent of node 0 hosts the store."""

    def __init__(self, start_process, config_file, backend):
        self.start_process = start_process
        self.config_file = config_file
        self.backend = backend
        self.run_dir = config_file.with_name("run")
        self.port = find_free_port()
        self.agents = [self.start_agent(node_index) for node_index in range(2)]

    def start_agent(self, node_index):
        options = ["--nnodes=2", "--max-restarts=3"]
        if self.backend == "static":
            options += ["--master-addr=127.0.0.1", f"--master-port={self.port}"]
            options += [f"--node-rank={node_index}"]
        else:
            options += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self.port}"]
            options += ["--local-addr=127.0.0.1"]
            options += [f"--rdzv-conf=is_host={int(node_index == 0)}"]
        command = [
            *FINETUNE_COMMAND,
            "train",
            self.config_file,
            f"max_steps={STEP_COUNT}",
            "ckpt_freq=2",
        ]
        torchrun = [sys.executable, "-m", "torch.distributed.run"]
        return self.start_process(*torchrun, *options, "--no-python", "--", *command)

    def wait_for_step(self, step):
        wait_until(lambda: count_steps(self.run_dir) >= step)

    def get_worker(self, node_index):
        [worker] = self.agents[node_index].children()
        return worker

    def assert_matches_single_process(self, config):
        assert [agent.wait(120) for agent in self.agents] == [0, 0]
        assert "resuming" in (self.run_dir / "logs" / "train.log").read_text()
        expected_run_dir = self.run_dir.with_name("expected")
        finetune.train(config, run_dir=expected_run_dir, max_steps=STEP_COUNT, num_microbatches=4)
        expected_losses = runs.read_column(expected_run_dir)
        assert runs.read_column(self.run_dir) == pytest.approx(expected_losses, rel=1e-4)


def test_replacement_static_agent_rejoins(start_process, config, config_file):
    job = TwoNodeJob(start_process, config_file, "static")
    job.wait_for_step(5)
    surviving_worker = job.get_worker(0)
    kill_process_tree(job.agents[1])
    # The restart count is now 1 on node 0, and 0 on node 1.
    wait_until(lambda: not surviving_worker.is_running())
    job.agents[1] = job.start_agent(1)
    job.assert_matches_single_process(config)


def test_c10d_agents_rejoin_after_worker_failure(
    start_process, config, config_file, monkeypatch, capfd
):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")
    job = TwoNodeJob(start_process, config_file, "c10d")
    job.wait_for_step(5)
    # The suspended worker cannot fail, like one blocked in NCCL. Its agent restarts it for the
    # membership change, which does not increment the restart count.
    job.get_worker(1).suspend()
    job.get_worker(0).kill()
    job.assert_matches_single_process(config)
    # A restarted worker that read stale gloo addresses would fail, and consume another restart.
    assert capfd.readouterr().err.count("failed (exitcode") == 1


def test_launcher_forwards_signals_and_waits_for_save(start_process, config_file, monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")
    run_dir = config_file.with_name("run")
    launcher = start_process(
        *FINETUNE_COMMAND, "train", config_file, "max_steps=100000", "--nproc_per_node=2"
    )
    wait_until(lambda: any("train" in child.cmdline() for child in launcher.children()))
    for save_count in (1, 2):  # The first signal arrives during worker startup.
        launcher.send_signal(signal.SIGUSR1)
        wait_until(
            lambda count=save_count: (
                launcher.poll() is not None or len(runs.list_saved_steps(run_dir)) >= count
            )
        )
        assert launcher.poll() is None
    workers = launcher.children()
    for worker in workers:
        worker.suspend()
    launcher.terminate()
    time.sleep(2)  # Longer than torchrun's shutdown timeout.
    for worker in workers:
        worker.resume()
    assert launcher.wait(120) == 128 + signal.SIGTERM
    assert runs.list_saved_steps(run_dir)[-1] == count_steps(run_dir)


def run_on_two_nodes(function):
    def run_as_node():
        os.environ.update(LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")
        return function(int(os.environ["RANK"]))

    return run_on_ranks(2, run_as_node)


def test_unshared_run_dir_is_rejected_on_all_nodes(config, tmp_path, monkeypatch):
    monkeypatch.setattr("finetune.training.rank_checks._VISIBILITY_TIMEOUT_SECONDS", 0.5)
    errors = run_on_two_nodes(lambda rank: finetune.train(config, run_dir=tmp_path / f"node{rank}"))
    assert all("node1 is not shared: rank 1" in error for error in errors)
    assert not list(tmp_path.glob("node*/.shared-*"))


def test_run_dir_with_delayed_visibility_is_accepted(config, tmp_path, monkeypatch):
    original_glob = Path.glob
    remaining_misses = 2

    def glob_with_delay(path, pattern, **options):
        nonlocal remaining_misses
        if pattern == ".shared-*" and remaining_misses:
            remaining_misses -= 1
            return iter(())
        return original_glob(path, pattern, **options)

    monkeypatch.setattr(Path, "glob", glob_with_delay)
    assert run_on_two_nodes(lambda _: finetune.train(config).step) == [4, 4]
    assert not list(tmp_path.glob("run/.shared-*"))


def get_gloo_interface(_rank):
    with initialize_distributed("cpu", timeout=20):
        return os.environ.get("GLOO_SOCKET_IFNAME")


def test_invalid_gloo_interface_is_reported(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    error, _ = run_on_two_nodes(get_gloo_interface)
    assert error.startswith("UserError") and "GLOO_SOCKET_IFNAME (currently missing0)" in error


@pytest.mark.parametrize(
    ("is_hostname_loopback", "configured_interface", "expected"),
    [(True, None, "eth1"), (True, "ib0", "ib0"), (False, None, None)],
)
def test_default_gloo_interface(is_hostname_loopback, configured_interface, expected, monkeypatch):
    def find_source_address(host):
        # MASTER_ADDR is loopback on node 0, which must use its route to node 1 instead.
        routes = {("0", "10.0.0.2"): "10.0.0.1", ("1", "127.0.0.1"): "10.0.0.2"}
        return routes.get((os.environ["RANK"], host))

    def list_interfaces():
        addresses = {"eth0": "10.9.0.1", "eth1": f"10.0.0.{int(os.environ['RANK']) + 1}"}
        return {name: [SimpleNamespace(address=value)] for name, value in addresses.items()}

    def skip_process_group(distributed, store, _timeout):
        # Rank 0 hosts the store, so it must exit last.
        if distributed.is_rank_zero:
            store.wait(["done"])
        else:
            store.set("done", "")

    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    if configured_interface:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", configured_interface)
    monkeypatch.setattr(
        socket, "gethostname", lambda: "127.0.1.1" if is_hostname_loopback else "10.9.0.1"
    )
    monkeypatch.setattr(psutil, "net_if_addrs", list_interfaces)
    monkeypatch.setattr("finetune.core.rendezvous._find_source_address", find_source_address)
    monkeypatch.setattr("finetune.core.distributed._create_process_group", skip_process_group)
    assert run_on_two_nodes(get_gloo_interface) == [expected, expected]
