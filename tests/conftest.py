import sys

import pytest
from cutlass import cute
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
def temporary_cache(tmp_path_factory, worker_id):
    """One for all the workers of a run."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEKIT_CACHE_DIR", str(folder))
        yield


@pytest.fixture(autouse=True)
def vectors_refuse_slices(monkeypatch):
    """They do once QuACK is imported, and tilekit must work beside it."""
    index = cute.TensorSSA.__getitem__

    def without_slices(vector, where, **options):
        caller = sys._getframe(1).f_globals["__name__"]
        assert not (isinstance(where, slice) and caller.startswith("tilekit.")), "Use numeric.part."
        return index(vector, where, **options)

    monkeypatch.setattr(cute.TensorSSA, "__getitem__", without_slices)
