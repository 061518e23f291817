"""Several processes, started for real: `--nproc`, torchrun on one node and on two, and SLURM's script."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import lehr
from lehr import hardware
from lehr.cli.launch import usual_processes
from tests.support.files import REPOSITORY
from tests.support.processes import TORCHRUN, finish, start, wait_for
from tests.support.ranks import needs_ranks

pytestmark = needs_ranks
LONG = {"phases": [{"steps": 150, "seq_len": 32}], "checkpoint": {"every": 10}}
MIDDLING = LONG | {"phases": [{"steps": 70, "seq_len": 32}]}


def worker(launcher, rank):
    children = psutil.Process(launcher.pid).children()
    return next(child for child in children if child.environ().get("RANK") == str(rank))


@pytest.mark.slow
def test_nproc_passes_on_a_signal_and_the_result(space):
    launcher = space.start("train", "run.yaml", "--nproc", 2, "phases.0.steps=100000", "--json")
    wait_for(space.steps_logged, launcher)
    launcher.send_signal(signal.SIGTSTP)
    wait_for(lambda: all(worker(launcher, rank).status() == psutil.STATUS_STOPPED for rank in (0, 1)))
    wait_for(lambda: psutil.Process(launcher.pid).status() == psutil.STATUS_STOPPED)
    launcher.send_signal(signal.SIGCONT)
    launcher.send_signal(signal.SIGTERM)
    out, err = launcher.communicate(timeout=60)
    assert launcher.returncode == 75, err
    assert json.loads(out)["step"] == space.steps_logged()
    assert space.status().items() >= {"state": "stopped", "world_size": 2}.items()


@pytest.mark.slow
def test_nproc_names_a_killed_process_and_leaves_none_behind_when_it_is_killed_itself(space):
    space.write(phases=[{"steps": 100_000, "seq_len": 32}])
    launcher = space.start("train", "run.yaml", "--nproc", 2)
    wait_for(space.steps_logged, launcher)
    worker(launcher, 0).kill()
    assert "Process 0 was killed by SIGKILL" in launcher.communicate(timeout=60)[1]
    assert (launcher.returncode, space.status()["state"]) == (1, "failed")

    launcher = space.start("train", "run.yaml", "--nproc", 2, "output=second")
    wait_for(lambda: space.steps_logged("second"), launcher)
    workers = [worker(launcher, rank) for rank in (0, 1)]
    launcher.kill()
    err = launcher.communicate(timeout=30)[1]  # the pipes close with the last process
    assert err.count("Lost contact") == 1 and "ValueError" not in err
    wait_for(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers))


@pytest.mark.slow
@pytest.mark.parametrize("pause", [0.1, 0.3, 1.0, 2.5])
def test_a_signal_while_the_processes_start_is_a_stop(space, pause):
    launcher = space.start("train", "run.yaml", "--nproc", 2, "phases.0.steps=100000")
    wait_for(lambda: len(psutil.Process(launcher.pid).children()) == 2, launcher)
    time.sleep(pause)
    launcher.terminate()
    out, err = launcher.communicate(timeout=60)
    assert launcher.returncode == 75 and (out + err).lower().count("run the same command") == 1, err


@pytest.mark.slow
def test_a_signal_within_exec_is_a_stop_too(space):
    Path("interrupted.py").write_text('exec("raise KeyboardInterrupt")')
    command = sys.executable, "-m", "lehr", "train", "run.yaml", "--plugin", "interrupted.py"
    assert subprocess.run(command, capture_output=True).returncode == 75


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("seed=1", 8),
        ("parallel.tensor=2", 8),
        ("parallel={replicate: 1, shard: 2}", 2),
        ("device=cuda:1", None),
    ],
)
def test_every_gpu_is_used_unless_the_run_says_otherwise(space, monkeypatch, setting, expected):
    monkeypatch.setattr(hardware, "gpu_count", lambda: 8)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert usual_processes(lehr.load_run("run.yaml", "device=auto", setting)) == expected


@pytest.mark.slow
def test_under_torchrun_a_killed_worker_costs_the_steps_since_the_last_checkpoint(space):
    space.write(**MIDDLING, parallel={"shard": 2})
    space.process("train", "run.yaml", "--nproc", 2, "output=unbroken")
    launcher = start(
        *TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=2", "-m", "lehr", "train", "run.yaml"
    )
    for step, rank in ((15, 1), (35, 0)):
        wait_for(lambda step=step: space.steps_logged() > step, launcher)
        worker(launcher, rank).kill()
    output, status = finish(launcher)
    assert status == 0, output
    resumed = [int(line.split()[3]) for line in output.splitlines() if line.startswith("Resuming")]
    assert len(resumed) == 2 and resumed[0] >= 10 and resumed[1] >= 30
    space.assert_same_run("out", "unbroken")


@pytest.fixture
def hosts():
    """Two network namespaces with a cable between them."""
    names = [f"lehr-{os.getpid()}-{n}" for n in (0, 1)]

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode
    ):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for n, name in enumerate(names):
            ip("-n", name, "address", "add", f"10.77.0.{n + 1}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")
        yield SimpleNamespace(
            names=names, cable=lambda state: ip("-n", names[1], "link", "set", "cable", state)
        )
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.slow
def test_two_hosts_carry_on_after_their_link_was_cut(space, hosts):
    space.write(**MIDDLING, parallel={"replicate": 2, "tensor": 2, "heartbeat": "10s"})

    def launch(output):
        return [
            start(
                *("ip", "netns", "exec", name, "env", "GLOO_SOCKET_IFNAME=cable", f"LEHR_CACHE=cache-{node}"),
                *(
                    *TORCHRUN,
                    "--nnodes=2",
                    f"--node-rank={node}",
                    "--nproc-per-node=2",
                    "--master-addr=10.77.0.1",
                ),
                *("-m", "lehr", "train", "run.yaml", f"output={output}"),
            )
            for node, name in enumerate(hosts.names)
        ]

    launchers = launch("out")
    wait_for(lambda: space.steps_logged() > 25, launchers[0])
    hosts.cable("down")
    for output, status in (finish(launcher, 60) for launcher in launchers):
        assert status and "Lost contact" in output, output
    assert space.status()["state"] == "failed"

    hosts.cable("up")
    for folder in ("out", "unbroken"):
        results = list(map(finish, launch(folder)))
        assert [status for _, status in results] == [0, 0], results
        assert ("Resuming after step" in results[0][0]) == (folder == "out")
    space.assert_same_run("out", "unbroken")
    space.train("output=one", "parallel=", "--stop-after", 10)
    assert space.column("loss")[:10] == pytest.approx(space.column("loss", "one"), rel=1e-4)


STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> requeued; fi',
    "srun": 'for n in 0 1; do SLURM_PROCID=$n SLURM_LOCALID=$n "$@" & done; wait $!; n=$?; wait; exit $n',
    "lehr": f'exec "{sys.executable}" -m lehr "$@"',
}


@pytest.mark.slow
def test_the_slurm_script_requeues_only_a_stopped_run(space, monkeypatch):
    Path("bin").mkdir()
    for name, script in STAND_INS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{space.path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    for name, value in {"JOB_ID": os.getpid(), "JOB_NODELIST": "here", "NTASKS": 2}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    space.write(**LONG)
    script = "bash", REPOSITORY / "recipes/slurm.sh", "run.yaml", "out"

    job = start(*script)
    wait_for(space.steps_logged, job)
    tasks = psutil.Process(job.pid).children(recursive=True)
    next(task for task in tasks if task.environ().get("RANK") == "1").send_signal(signal.SIGUSR1)
    assert finish(job)[1] == 75 and Path("requeued").read_text() == f"requeue {os.getpid()}\n"
    Path("requeued").unlink()
    assert finish(start(*script, "seed=1"))[1] == 2 and not Path("requeued").exists()
    assert finish(start(*script))[1] == 0 and not Path("requeued").exists()
    assert space.status().items() >= {"state": "finished", "world_size": 2}.items()


@pytest.mark.slow
def test_the_watchdog_has_left_torch_before_the_exit(space):
    """A thread that is inside torch when Python shuts down aborts the process."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    prelude = "import atexit, threading\natexit.register(lambda: print(threading.enumerate()))"
    both = [space.start("train", "run.yaml", prelude=prelude, env=shared | {"RANK": rank}) for rank in "01"]
    for output, status in map(finish, both):
        assert status == 0 and "lehr-watchdog" in output and "lehr-listener" not in output


def without_a_launcher(size):
    """The variables under which the first process keeps the store."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    return {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_when_the_process_with_the_store_is_lost_one_other_says_so(space, fate):
    shared = without_a_launcher(3)
    words = "train", "run.yaml", "phases.0.steps=100000", "parallel.heartbeat=10s"
    first, *others = (space.start(*words, env=shared | {"RANK": rank}) for rank in "012")
    try:
        wait_for(space.steps_logged, first)
        first.send_signal(signal.Signals[fate])
        said = [other.communicate(timeout=60)[1].count("Lost contact") for other in others]
    finally:
        first.kill()
    assert said == [1, 0] and [other.returncode for other in others] == [1, 1]


@pytest.mark.slow
def test_the_process_with_the_store_stays_until_the_others_have_read_its_error(space):
    shared = without_a_launcher(2)
    slow_to_look = "from lehr.distributed import watchdog; watchdog.BEAT_SECONDS = 3\n"
    slow_to_look += "import time, lehr.cli.commands as c; c.train = lambda arguments: time.sleep(60)"
    first = space.start("train", "run.yaml", "sede=1", env=shared | {"RANK": "0"})
    second = space.start("train", "run.yaml", prelude=slow_to_look, env=shared | {"RANK": "1"})
    assert [finish(process)[1] for process in (first, second)] == [2, 2]
