import pytest
from hypothesis import HealthCheck, Phase, settings

# Every example compiles a kernel, so there are few, and the same ones each time.
settings.register_profile(
    "tilekit",
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("tilekit")


@pytest.fixture(autouse=True)
def unchecked_unless_run(request, monkeypatch):
    """`TILEKIT_CHECK=1 pytest` runs kernels in checked mode, but leaves the tests of PTX alone."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("TILEKIT_CHECK", raising=False)


@pytest.fixture(autouse=True, scope="session")
def temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEKIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
