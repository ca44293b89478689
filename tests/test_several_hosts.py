"""Runs the script in docs/hosts.md as real processes over loopback, with two devices each."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.subprocesses import ROOT

pytestmark = pytest.mark.slow

ROWS, BATCH, STEPS, KILLED_AT = 250, 24, 30, 14


@contextlib.contextmanager
def job(folder, processes, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # gRPC would send even loopback traffic to a proxy.
    env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(processes):
            command = ["-m", "tests.host_worker", port, processes, index, *arguments]
            worker = subprocess.Popen(
                [sys.executable, *map(str, command)],
                cwd=folder,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        yield workers


def run_to_the_end(folder, processes):
    with job(folder, processes) as workers:
        assert [worker.wait() for worker in workers] == [0] * processes
    return [json.loads((folder / f"record-{i}.json").read_text()) for i in range(processes)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_to_the_end(tmp_path_factory.mktemp("unbroken"), 2)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    with job(folder, 2, KILLED_AT) as workers:
        for worker in workers:
            assert "paused\n" in worker.stdout
        for worker in reversed(workers):
            worker.send_signal(signal.SIGKILL)
        assert [worker.wait() for worker in workers] == [-signal.SIGKILL] * 2
    return folder


def global_batches(records):
    return np.hstack([record["rows"] for record in records]).tolist()


def restart(killed, folder, processes, unbroken):
    """Finishes the killed job, and checks that it sees the batches that were still to come."""
    shutil.copytree(killed, folder, dirs_exist_ok=True)
    records = run_to_the_end(folder, processes)
    # The save at step 12 may have been cut short. Both steps lie in mid-epoch.
    assert {record["done"] for record in records} in ({8}, {12})
    assert global_batches(records) == global_batches(unbroken)[records[0]["done"] :]
    return records


def assert_states_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, leaf in expected.items():
        np.testing.assert_allclose(actual[name], leaf, rtol=1e-4, atol=1e-6, err_msg=name)


def test_two_processes_train_like_one(unbroken, tmp_path):
    (alone,) = run_to_the_end(tmp_path, 1)
    assert np.shape(alone["rows"]) == (STEPS, BATCH)
    assert global_batches(unbroken) == alone["rows"]
    for host in unbroken:
        assert_states_close(host["state"], alone["state"])


def test_padded_evaluation_counts_each_row_once(unbroken):
    for host in unbroken:
        table, kernel, bias = (
            next(np.array(x) for path, x in host["state"].items() if "params" in path and n in path)
            for n in ("embedding", "kernel", "bias")
        )
        tokens, targets = (np.array(host["data"][name]) for name in ("token", "target"))
        errors = ((table[tokens] @ kernel + bias)[:, 0] - targets) ** 2
        assert host["count"] == ROWS
        assert host["total"] == pytest.approx(errors.sum(), rel=1e-4)
        assert errors.mean() < 0.1 * targets.var()


def test_a_resumed_stack_gives_each_row_once_over_all_hosts(unbroken):
    assert np.sort([host["rebatched"] for host in unbroken], axis=None).tolist() == [*range(96)]


def test_a_callback_that_fails_on_one_host_fails_the_step_on_both(unbroken):
    first, second = unbroken
    assert first["values"] == second["values"] == [9, 9, 9]
    # Without axis_name the first process sees all 12 rows; with it, each device sees its 3.
    assert (first["shapes"], second["shapes"]) == ([12] * 3 + [3] * 4, [3] * 4)
    for host, causes in ((first, ["diverged", "another"]), (second, ["another", "diverged"])):
        for error, cause in zip(host["errors"], causes, strict=True):
            assert cause in error


def test_a_killed_job_ends_with_the_same_bits(unbroken, killed, tmp_path):
    for host in restart(killed, tmp_path, 2, unbroken):
        assert host["state"] == unbroken[0]["state"]


def test_a_killed_job_restarts_on_three_processes(unbroken, killed, tmp_path):
    for host in restart(killed, tmp_path, 3, unbroken):
        assert host["count"] == ROWS
        assert_states_close(host["state"], unbroken[0]["state"])
