"""Parsing of command-line overrides, and the error messages for invalid ones."""

import subprocess
import sys
from pathlib import Path

import pytest

from dsn_cli.cli.main import COMMANDS, main
from dsn_cli.sweeps.plan import make_plan


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["reg.lamda=3"], "Did you mean reg.lambda?"),
        (["+reg.lamda=3"], "Did you mean reg.lambda?"),
        (["epochs=3"], "Did you mean train.epochs?"),
        (["reg.lambda=-1"], "greater than or equal to 0"),
        (["reg.lambda=nan"], "finite"),
        (["-m", "reg.lambda=1,-1"], "reg.lambda=-1"),
        (["reg.lambda=1,2"], "Add -m"),
        (["data=mnsit"], "Choose from"),
        (["experiment=nothing"], "Choose from"),
        (["experiment=absent.yaml"], "Cannot read the experiment"),
        (["data.path=table.csv"], "does not apply to data=digits"),
        (["model.hidden=64"], "[64,32]"),
        (["model=resnet", "model.depth=21"], "6n + 2"),
        (["data.val_fraction=1"], "less than 1"),
        (["model=resnet", "lipschitz.max=1"], "requires model=mlp, cnn or custom"),
        (["device=gpu"], "Use auto, cpu"),
        (["digits"], "is not KEY=VALUE"),
        (["-m", "reg.mu=logspace(0,1,3)"], "two positive endpoints"),
        (["-m", "seed=range(1000000000)"], "10,000"),
        (["-m", "seed=1,2", "hydra.sweep.subdir=same"], "two jobs the same directory"),
    ],
)
def test_invalid_override_prints_error_and_creates_no_files(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_sweep_expands_to_cartesian_product():
    plan = make_plan(["reg.lambda=logspace(1e-4,1e-2,3)", "model.hidden=[],[3,2]", "seed=7"], True)
    assert [job.swept for job in plan.jobs] == [
        {"reg.lambda": lam, "model.hidden": hidden}
        for lam in (1e-4, 1e-3, 1e-2)
        for hidden in ([], [3, 2])
    ]
    assert [(job.config.reg.lam, job.config.seed) for job in plan.jobs[::2]] == [
        (1e-4, 7),
        (1e-3, 7),
        (1e-2, 7),
    ]


def test_multirun_flag_is_accepted_between_overrides(capsys):
    assert main(["train", "seed=1", "-m", "reg.mu=0,1", "--cfg", "job"]) == 0
    assert capsys.readouterr().out.count("seed: 1\n") == 2


@pytest.mark.parametrize("directory", ["données", "a b", "x (1)", "50%&=;"])
def test_paths_need_no_inner_quotes(directory):
    (job,) = make_plan([f"data.root=/{directory}", f"hydra.run.dir={directory}/r"], False).jobs
    assert (job.config.data.root, job.path) == (f"/{directory}", Path(directory, "r"))


def test_runs_in_same_second_get_distinct_directories():
    assert len({make_plan([], False).jobs[0].path for _ in range(3)}) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_experiment_file_extends_preset_and_overrides_take_precedence(tmp_path, encoding):
    lines = [
        "defaults: [s_shape, _self_]  # λ", "reg: {mu: 1e-3}", "train: {epochs: 3}",
        "hydra: {sweeper: {params: {reg.lambda: 'logspace(1e-3,1e-1,3)', seed: [0, 1]}}}",
    ]  # fmt: skip
    (path := tmp_path / "mon essai.yaml").write_text("\r\n".join(lines), encoding)
    jobs = make_plan([f"experiment={path}", "train.epochs=2", "seed=5"], True).jobs
    assert [job.swept for job in jobs] == [{"reg.lambda": lam} for lam in (1e-3, 1e-2, 1e-1)]
    config = jobs[0].config
    assert (config.data.name, config.reg.mu, config.train.epochs, config.seed) == (
        "s_shape",
        1e-3,
        2,
        5,
    )


def test_misspelled_key_in_experiment_file_is_rejected(tmp_path, capsys):
    (path := tmp_path / "mine.yaml").write_text("reg: {lamda: 1}")
    assert main(["train", f"experiment={path}"]) == 2
    assert "Did you mean reg.lambda?" in capsys.readouterr().err


@pytest.mark.slow
def test_help_does_not_import_torch_mlflow_or_numpy():
    code = f"""
import contextlib, sys
from dsn_cli.cli.main import main
for command in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
print({{"torch", "mlflow", "numpy"}} & set(sys.modules))"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.endswith("set()\n")
    assert "reg.lambda=" in output
