import shutil

import huggingface_hub
import pytest


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves the folders of `tmp_path` by name, and only the files that are asked for. Returns where those land."""

    def download(name, revision, allow_patterns):
        repository, snapshot = tmp_path / name.removeprefix("owner/"), tmp_path / "snapshots" / name
        files = [str(path.relative_to(repository)) for path in repository.rglob("*.*")]
        for file in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(repository / file, snapshot / file)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return tmp_path / "snapshots"


@pytest.fixture(scope="module")
def one_draft_pass():
    """Training the draft layer is most of a tiny model's tuning. test_tuning_parts.py trains it in full."""
    from dsa_edge.export.tuning.trainer import Schedule

    usual = Schedule.of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Schedule, "of", lambda architecture: usual(architecture)._replace(draft_passes=1))
        yield
