"""The lock on a checkpoint folder, on a file system that has no `flock`."""

import errno
import multiprocessing
import os
import signal
import socket
import sys
import threading

import pytest

from fnunsup.train.storage import lock

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks")


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def no_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(lock, "_RENEWAL", 0.05)


@pytest.fixture
def job(tmp_path):
    """Starts a process that holds the folder, as if on `host`."""
    context, jobs = multiprocessing.get_context("fork"), []

    def start(host):
        def hold():
            socket.gethostname = lambda: host
            with lock.held(tmp_path):
                holds.set()
                threading.Event().wait()

        holds = context.Event()
        jobs.append(context.Process(target=hold))
        jobs[-1].start()
        assert holds.wait(60)
        return jobs[-1]

    yield start
    for process in jobs:
        process.kill()


def assert_refused(folder):
    with pytest.raises(RuntimeError, match="in use by another run"), lock.held(folder):
        pass


@pytest.mark.parametrize("host", [socket.gethostname(), "another-node"], ids=["here", "elsewhere"])
def test_a_live_job_keeps_its_folder(host, no_flock, job, tmp_path):
    job(host)
    assert_refused(tmp_path)
    assert_refused(tmp_path)


@pytest.mark.parametrize("no_flock", [errno.ENOSYS], indirect=True)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("host", [socket.gethostname(), "another-node"], ids=["here", "elsewhere"])
def test_a_killed_job_gives_way_to_its_requeued_self(host, number, no_flock, job, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_LEASE", 2.0)
    killed = job(host)
    os.kill(killed.pid, number)
    killed.join()
    assert (tmp_path / "lease").read_text().count(host) == 1
    with lock.held(tmp_path):
        assert_refused(tmp_path)
    assert not (tmp_path / "lease").exists()


def test_the_marker_of_a_soft_lock_blocks_nobody(no_flock, tmp_path):
    (tmp_path / "lock").write_text("1\nanother-node\n")
    with lock.held(tmp_path):
        assert_refused(tmp_path)


def test_with_flock_a_killed_job_leaves_nothing_to_wait_for(job, tmp_path):
    killed = job("another-node")
    assert_refused(tmp_path)
    killed.kill()
    killed.join()
    with lock.held(tmp_path):
        assert not (tmp_path / "lease").exists()
