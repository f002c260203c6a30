import gc
import os
import shutil
from functools import cache

import pytest
from click.testing import CliRunner

from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.select import why_no_cuda
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.main import cli
from tests.support.emulated_gpu import EmulatedGpu, why_no_emulator
from tests.support.jetson import SimulatedBoard
from tests.support.tensorrt import tensorrt_or_skip

# These have only short files. They run last, so that neither process of `make test` waits long for the other.
_LAST = ("tests/cli/", "tests/deploy/", "tests/description/", "tests/doctor/")

# Importing torch and transformers makes many objects that last, and every full collection would visit them all.
gc.set_threshold(50_000, 20, 20)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.nodeid.startswith(_LAST))
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(tmp_path_factory):
    """One for a whole run: the folder of each of its processes lies in the run's own."""
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "DSA_EDGE_CACHE", str((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "cache")
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_real_board(tmp_path_factory):
    """Even on a Jetson, no test may reach its clocks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DSA_EDGE_ROOT", str(tmp_path_factory.getbasetemp() / "no board"))
        yield


@pytest.fixture
def board(request, tmp_path, monkeypatch):
    """An AGX Orin in MAXN, unless the test is parametrized with another kind."""
    monkeypatch.setenv("DSA_EDGE_ROOT", str(tmp_path / "board"))
    return SimulatedBoard(tmp_path / "board", getattr(request, "param", "agx"))


@pytest.fixture
def real_gpu():
    """Makes GPUs, and closes them afterwards."""
    if reason := why_no_cuda():
        pytest.skip(f"needs a GPU: {reason}")
    from dsa_edge.backends.driver import DriverGpu

    made = []
    yield lambda sms=None, **options: made.append(DriverGpu(sms, **options)) or made[-1]
    for gpu in made:
        gpu.close()


@pytest.fixture(params=["emulated", "real_gpu"])
def gpu(request):
    return _gpu(request, request.param)


@pytest.fixture
def emulated_gpu(request):
    return _gpu(request, "emulated")


def _gpu(request, kind):
    if kind == "real_gpu":
        return request.getfixturevalue("real_gpu")()
    if reason := why_no_emulator():
        pytest.skip(reason)
    return EmulatedGpu()


@pytest.fixture(params=["lowering", "cuda-emulated", "cuda-real_gpu", "plugins-emulated", "plugins-real_gpu"])
def start_backend(request, monkeypatch):
    """Starts a graph on each back end in turn: the exact lowering, the kernels, and the plugins under a stand-in."""
    kind, _, device = request.param.partition("-")
    if kind == "lowering":
        from dsa_edge.backends.ort import OrtBackend

        return lambda *model, slots=1: OrtBackend(*model, exact=True, slots=slots)
    gpu = _gpu(request, device)
    if kind == "cuda":
        return lambda *model, slots=1: CudaBackend(*model, gpu, slots=slots)
    tensorrt_or_skip()
    from tests.support.stand_in_engine import engine_backend

    return lambda *model, slots=1: engine_backend(monkeypatch, *model, gpu, slots)


@pytest.fixture
def early_routing(monkeypatch):
    """Sparse prefill begins at position 128, and a tile reads as few as 16 keys."""
    for module in ("ops.step", "ops.attention_kernels", "backends.backend"):
        monkeypatch.setattr(f"dsa_edge.{module}.DENSE_PROMPT", 128)
    monkeypatch.setattr("dsa_edge.ops.step.PROMPT_BUDGET", 16)


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    from tests.support.tiny import RECIPE

    path = tmp_path_factory.mktemp("recipe") / "tiny.yaml"
    path.write_text(RECIPE)
    return str(path)


@pytest.fixture(scope="session")
def quick_recipe(tmp_path_factory):
    """For tests that do not look at the quality of the fit, of the ladder or of the router."""
    path = tmp_path_factory.mktemp("recipe") / "quick.yaml"
    path.write_text(
        "calibration: {window: 64, windows: 3, held_out: 1, gradient_windows: 1}\n"
        "ladder: [0.62]\nmodes: {conservative: {rate: 0.62}, adaptive: {rate: 0.62}}\n"
        "router: {length: 32, steps: 1}\n"
    )
    return str(path)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from tests.support.tiny import save_checkpoint

    folder = tmp_path_factory.mktemp("checkpoint")
    save_checkpoint(folder)
    return folder


@pytest.fixture(scope="session")
def bundle(tmp_path_factory, checkpoint, recipe):
    from dsa_edge.export.pipeline import export

    folder = tmp_path_factory.mktemp("bundles") / "tiny"
    export(str(checkpoint), folder, recipe)
    return open_bundle(folder)


@pytest.fixture(scope="session")
def bypassing(tmp_path_factory, checkpoint):
    """The same model, with bypass gates in use on every rung."""
    from dsa_edge.export.pipeline import export
    from tests.support.tiny import RECIPE

    folder = tmp_path_factory.mktemp("bypassing")
    (folder / "recipe.yaml").write_text(RECIPE + "bypass: {use: always, shares: [0.15]}\n")
    export(str(checkpoint), folder / "tiny", str(folder / "recipe.yaml"))
    return open_bundle(folder / "tiny")


@pytest.fixture(scope="session")
def export_seeing(tmp_path_factory):
    """Gives a family's lossless bundle, with the source model and its image processor."""
    from dsa_edge.export.pipeline import export
    from tests.support.seeing import RECIPE, save_seeing

    @cache
    def exported(family):
        folder = tmp_path_factory.mktemp(family)
        source = save_seeing(folder / "model", family)
        (folder / "recipe.yaml").write_text(RECIPE + "scales: float16\ncache: fp16\nmax_prefill_kl: 0\n")
        export(str(folder / "model"), folder / "tiny", str(folder / "recipe.yaml"))
        return open_bundle(folder / "tiny"), *source

    return exported


@pytest.fixture(scope="session")
def seeing(export_seeing):
    return export_seeing("idefics3")[0]


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return shutil.copytree(bundle.path, tmp_path / "bundle")


@pytest.fixture
def checkpoint_copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "checkpoint")


@pytest.fixture
def command():
    """Runs the command line. An exception that would have been a traceback fails the test."""
    return lambda *words, stdin=None: CliRunner().invoke(cli, list(map(str, words)), stdin, catch_exceptions=False)
