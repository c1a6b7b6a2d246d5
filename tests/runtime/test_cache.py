import multiprocessing
import os
import resource
import signal
import time

import pytest
import torch

from tests.runtime.kernels import fresh, host_scale
from tests.support import python, refused
from tilekit.runtime import cache


def scale_is_right(shift=0):
    y = torch.zeros(2, 4)
    fresh(host_scale)(torch.ones(2, 4), y, 2.0, shift=shift)
    return bool((y == 2 + shift).all())


def test_a_second_process_traces_nothing_and_still_checks(cpu):
    code = """
from tests.runtime.test_cache import *
from tests.runtime import kernels
kernels.use_the_cpu()
work = kernels.Work()
assert scale_is_right() and work.traced == 0
with refused("`y` has 3 rows"):
    fresh(host_scale)(torch.ones(2, 4), torch.ones(3, 4), 2.0)
"""
    assert scale_is_right()
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:-1] + b"?"]
)
def test_a_damaged_entry_is_rebuilt(cpu, work, folder, damage):
    assert scale_is_right()
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert scale_is_right() and scale_is_right()
    assert work.compiled == 2


def test_the_default_folder_is_the_users_and_private(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEKIT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.write("key", b"data")
    (entry,) = (tmp_path / "tilekit/kernels").iterdir()
    assert (entry.stat().st_mode & 0o777, entry.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_what_others_can_write_is_not_trusted(folder):
    cache.write("key", b"data")
    assert cache.read("key") == b"data"
    next(folder.iterdir()).chmod(0o666)
    assert cache.read("key") is None
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        cache.write("other", b"data")
    assert cache.read("other") is None


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setenv("TILEKIT_CACHE_MB", "1")
    for age, key in enumerate("abc"):
        cache.write(key, bytes(300_000))
        os.utime(folder / f"{key}.entry", (age, age))
    cache.read("a")
    cache.write("d", bytes(300_000))
    assert [key for key in "abcd" if cache.read(key)] == ["a", "c", "d"]
    monkeypatch.setenv("TILEKIT_CACHE_MB", "lots")
    with refused("TILEKIT_CACHE_MB is 'lots'"):
        cache.write("e", b"")


def test_a_folder_that_cannot_be_made_only_loses_the_caching(cpu, folder):
    folder.parent.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="cannot cache"):
        assert scale_is_right()


def test_a_write_that_runs_out_of_room_leaves_nothing(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="cannot cache"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            cache.write("key", bytes(100_000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(folder.iterdir())


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_eight_cold_processes_of_which_some_are_killed(cpu, work):
    def rank(number):
        if number == 0:  # This one dies with an entry half published.
            os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        assert all(scale_is_right(shift) for shift in range(4))

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank, args=(number,)) for number in range(8)]
    for process in ranks:
        process.start()
    for process in ranks[1:3]:
        time.sleep(0.1)
        process.kill()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks[3:]] == [0] * 5
    assert all(scale_is_right(shift) for shift in range(4))
    assert work.traced == 0
