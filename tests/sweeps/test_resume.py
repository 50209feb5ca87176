"""Starting or resuming a sweep preserves existing files."""

from pathlib import Path

import pytest

from dsn_cli.cli.main import main
from dsn_cli.runs.directory import RunDirectory
from tests.support.runs import QUICK_OVERRIDES


def write_files(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.name)


@pytest.mark.slow
def test_resume_with_more_epochs_archives_models_and_report(working_directory, capsys):
    user_files = ["s/export/best.onnx", "s/plots/figure.svg"]
    write_files(*user_files)
    assert main(["train", "-m", *QUICK_OVERRIDES, "hydra/launcher=basic", "hydra.sweep.dir=s"]) == 0
    write_files("s/0/export/model.json", "s/report/notes.txt")
    model, table = Path("s/0/model.pt").read_bytes(), Path("s/report/table.md").read_text()

    assert main(["resume", "s", "train.epochs=6"]) == 0
    output = capsys.readouterr().out
    assert "now in s/0/earlier/1\n" in output
    assert "now in s/earlier/1/report\n" in output
    assert RunDirectory.open("s/0/earlier/1").read_config().train.epochs == 5
    assert Path("s/0/earlier/1/model.pt").read_bytes() == model
    assert Path("s/earlier/1/report/table.md").read_text() == table
    for path in (*user_files, "s/0/earlier/1/export/model.json", "s/earlier/1/report/notes.txt"):
        assert Path(path).read_text() == Path(path).name
    assert Path("s/report/table.md").exists()
