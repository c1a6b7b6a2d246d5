import pytest

from tests.runtime import kernels
from tilekit.runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache for each test."""
    monkeypatch.setenv("TILEKIT_CACHE_DIR", str(tmp_path / "cache"))
    return cache.folder()


@pytest.fixture
def cpu(monkeypatch):
    kernels.use_the_cpu(monkeypatch)


@pytest.fixture
def work(monkeypatch):
    return kernels.Work(monkeypatch)
