"""Support for Hydra's features: user-defined options, override grammar, flags and settings."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from dsn_cli.cli.main import main
from dsn_cli.errors import DsnError
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.sweeps.plan import make_plan

USER_OPTIONS = {
    "data/shop": "defaults: [csv, _self_]\npath: shop.csv\ntarget: price",
    "data/bare": "name: csv\npath: ${hydra:runtime.cwd}/bare.csv",
    "data/packaged": "# @package _global_\ndefaults: [/data/iris@data, _self_]\nseed: 3",
    "model/here": "defaults: [/model/mlp@_here_, _self_]\nhidden: [5]",
    "model/wide": "defaults: [mlp, _self_]\nhidden: [7]",
    "model/small/conv": "# @package _global_\ndefaults: [/model/cnn, _self_]\nmodel: {pool: avg}",
    "model/global": "# @package _global_\ndefaults: [cnn, _self_]\nmodel: {pool: avg}",
    "activation/few": "defaults: [spline, _self_]\nmax_knots: 2",
    "activation/relu": "name: prelu",
    "experiment/plain": "defaults: [{override /model: wide}]\nreg: {mu: 0.5}",
    "experiment/headed": "# @package _global_\ndefaults: [circle, _self_]\nreg: {mu: 0.25}",
    "experiment/hooks": "hydra: {callbacks: {mine: {_target_: mine.Hook}}}",
    "experiment/broken": "reg: [",
    "hydra/launcher/ours": "defaults: [submitit_slurm]\npartition: ours",
}


@pytest.fixture(autouse=True)
def write_user_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in USER_OPTIONS.items():
        for directory in ("conf", "my conf, é"):
            (path := Path(directory, f"{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


def plan_with_user_options(*overrides, multirun=False):
    return make_plan(list(overrides), multirun, ["my conf, é"])


def run_dsn(*arguments, **environment):
    command = [sys.executable, "-m", "dsn_cli", *arguments]
    return subprocess.check_output(command, text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["data=shop"], {"data.name": "csv", "data.target": ["price"]}),
        (["data=bare", "data.exclude=[id]"], {"data.exclude": ["id"]}),
        (["model=wide", "activation=few"], {"model.hidden": [7], "activation.max_knots": 2}),
        (["data=packaged"], {"data.name": "iris", "seed": 3}),
        (["model=here"], {"model.name": "mlp", "model.hidden": [5]}),
        (["model=small/conv"], {"model.name": "cnn", "model.pool": "avg"}),
        (["model=global"], {"model.pool": "avg", "activation.init": "relu"}),
        (["experiment=plain"], {"model.hidden": [7], "reg.mu": 0.5}),
        (["+experiment=headed"], {"data.name": "circle", "reg.mu": 0.25}),
        (["hydra.job.chdir=false", "hydra.output_subdir=null", "hydra/job_logging=none"], {}),
        (
            ["experiment=plain", "tracking.experiment=${hydra:runtime.choices.experiment}"],
            {"tracking.experiment": "plain"},
        ),
        (
            ["hydra.job.name=x", "tracking.experiment=${hydra:job.name}"],
            {"tracking.experiment": "x"},
        ),
    ],
)
def test_user_options_compose_expected_config(overrides, expected):
    assert (
        plan_with_user_options(*overrides).jobs[0].config.as_flat_dict().items() >= expected.items()
    )


@pytest.mark.parametrize(
    "overrides",
    [
        "data=wine lipschitz.max=1",
        "data=csv data.path=a.csv data.target=y activation=relu",
        "experiment=fashion_certified_cnn",
        "experiment=cifar10_resnet",
        "experiment=denoiser",
        "experiment=wasserstein",
        "experiment=s_shape",
        "model=custom model._target_=a.b +model.width=3",
    ],
)
def test_stored_config_is_valid_experiment(overrides):
    config = make_plan(overrides.split(), False).jobs[0].config
    RunDirectory(Path()).write_config(config)
    assert make_plan(["experiment=config.yaml"], False).jobs[0].config == config


def test_searchpath_provides_user_options_and_launcher():
    plan = make_plan(["hydra.searchpath=[file://conf]", "data=bare", "hydra/launcher=ours"], True)
    assert plan.launcher["partition"] == "ours"
    assert plan.jobs[0].config.data.path == str(Path("bare.csv").absolute())


def test_glob_matches_built_in_and_user_options():
    jobs = plan_with_user_options("activation=glob([*l*,few],exclude=relu)", multirun=True).jobs
    assert {"few", "leaky_relu", "prelu", "spline"} <= {job.swept["activation"] for job in jobs}
    assert "relu" not in {job.config.activation.name for job in jobs}


def test_job_num_and_override_dirname_resolve_per_job():
    dirname_key = "hydra.job.config.override_dirname"
    subdirectory_overrides = [
        "hydra.sweep.subdir=${hydra:job.override_dirname}",
        f"{dirname_key}.kv_sep=-",
    ]
    overrides = [
        "reg.mu=0,1",
        "seed=${hydra:job.num}",
        f"{dirname_key}.exclude_keys=[seed]",
        *subdirectory_overrides,
    ]
    jobs = plan_with_user_options(*overrides, multirun=True).jobs
    assert [(str(job.path), job.config.seed) for job in jobs] == [("reg.mu-0", 0), ("reg.mu-1", 1)]


def test_dict_override_does_not_leak_between_jobs():
    jobs = plan_with_user_options(
        "model=custom", "model._target_=a.b", "+model.more={x:1},{y:2}", multirun=True
    ).jobs
    assert [job.config.as_dict()["model"]["more"] for job in jobs] == [{"x": 1}, {"y": 2}]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["hydra.job.chdir=true"], "support hydra.job.chdir"),
        (["+hydra.job.env_set.A=1"], "in the shell"),
        (["hydra.job.env_copy=[PATH]"], "in the shell"),
        (["experiment=hooks"], "support hydra.callbacks"),
        (["hydra.verbose=true"], "support hydra.verbose"),
        (["hydra.output_subdir=x"], "config.yaml"),
        (["hydra.sweeper.max_batch_size=2"], "support hydra.sweeper"),
        (["hydra.launcher.prefer=threads"], "only n_jobs"),
        (["hydra.launcher.n_jobs=1,2"], "cannot be swept"),
        (["hydra/launcher=submitit_slurm"], "Add -m"),
        (["hydra.sweep.dir=s"], "Add -m"),
        (["experiment=mu_sweep", "hydra.run.dir=r"], "hydra.sweep.dir"),
        (["activation=relu"], "Rename"),
        (["experiment=broken"], "broken.yaml"),
        (["seed=${hydra:job.nothing}"], "seed"),
        (["hydra.mode=MULTIRUN", "seed=glob(*)"], "from 1 to"),
        (["model=custom", "model._target_=a.b", "model.width=3"], r"\+model.width=3"),
        (["+model.width=3"], "Unknown key"),
    ],
)
def test_unsupported_or_invalid_override_is_rejected(overrides, message):
    with pytest.raises(DsnError, match=message):
        plan_with_user_options(*overrides)


@pytest.mark.slow
def test_cfg_prints_and_resolves_hydra_settings(capsys):
    def read_printed_config(*arguments):
        assert main(["train", "-cd", "conf", "experiment=plain", "+seed=4", *arguments]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    assert "${now:" in read_printed_config("--cfg", "hydra")["hydra"]["run"]["dir"]
    assert "$" not in read_printed_config("--cfg", "hydra", "--resolve", "-p", "hydra.run")["dir"]
    full_config = read_printed_config("--cfg", "all", "--resolve")
    assert (full_config["seed"], full_config["hydra"]["launcher"]["n_jobs"]) == (4, -1)
    assert read_printed_config("--cfg", "job", "--resolve", "-p", "reg")["mu"] == 0.5


@pytest.mark.slow
def test_info_prints_defaults_list():
    output = run_dsn("train", "-cd", "conf", "experiment=plain", "--info", "defaults")
    assert "model/wide" in output and "data/digits" in output


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("dsn tr", ["train"]),
        ("dsn train data=ir", ["data=iris"]),
        ("dsn train seed=1,2 -m reg.la", ["reg.lambda="]),
        ("dsn train --config-dir conf model=wi", ["model=wide"]),
        ("dsn train experiment=lambda_s", ["experiment=lambda_sweep"]),
        ("dsn train experiment=circle data.poi", ["data.points="]),
        ("dsn train data=absent data.poi", []),
        ("dsn resume ", []),
    ],
)
def test_shell_completion_lists_candidates(line, expected, monkeypatch, capsys):
    monkeypatch.setenv("COMP_LINE", line)
    assert main(["-sc", "query=bash"]) == 0
    assert capsys.readouterr().out.split() == expected


@pytest.mark.slow
def test_documented_bash_command_installs_completion():
    script = """
        eval "$(dsn -sc install=bash)"
        COMP_LINE='dsn train data=ir' COMP_POINT=17 COMP_CWORD=2 hydra_bash_completion
        echo "$COMPREPLY"; complete -p dsn"""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path})
    assert output.startswith(b"data=iris\ncomplete")
