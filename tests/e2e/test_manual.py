"""Checks of the documentation's commands (with shortened training), links and package list."""

import contextlib
import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from setuptools import Distribution
from setuptools.config.pyprojecttoml import apply_configuration

from dsn_cli.cli.main import main
from dsn_cli.tracking import ui

ROOT = Path(__file__).parents[2]
EXTRA_ARGUMENTS_BY_SUBSTRING = {
    "dsn train": ["train.epochs=1"],
    " -m ": ["seed=0", "tracking.plots=false", "hydra/launcher=basic"],
    "houses": ["recipe=plain", "tracking.plots=false"],
    "lipschitz.max": ["tracking.plots=false"],
    "denoiser": ["data.patches=8", "model.blocks=1", "tracking.plots=false"],
    "dsn certify": ["--quick"],
}


def read_code_blocks(page, language):
    return re.findall(f"(?s)```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"))


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/walk.md"])
def test_documented_commands_run_and_create_documented_files(page, working_directory, monkeypatch):
    rng, served_links = np.random.default_rng(0), []
    pd.DataFrame(rng.random((30, 2)), columns=["area", "price"]).to_csv("houses.csv")
    Path("photos").mkdir()
    for index in range(4):
        Image.fromarray(rng.integers(255, size=(32, 32), dtype="u1")).save(f"photos/{index}.png")
    monkeypatch.setattr(ui, "_serve_ui", lambda uri, port, link: served_links.append(link))
    for line in "".join(read_code_blocks(page, "sh")).splitlines():
        if line.startswith("dsn "):
            extra_arguments = [
                argument
                for substring, arguments in EXTRA_ARGUMENTS_BY_SUBSTRING.items()
                if substring in line
                for argument in arguments
            ]
            assert main([*shlex.split(line, comments=True)[1:], *extra_arguments]) == 0, line
    assert len(served_links) == 1
    for name in re.findall(r"`(\S+/\S+\.(?:png|pdf))`", (ROOT / page).read_text("utf-8")):
        assert Path(name).exists() and Path(name).with_suffix(".pdf").exists()


def create_credit_table(row_count=150):
    """Return random rows with the columns of the credit card table."""
    rng = np.random.default_rng(0)
    delays = [f"PAY_{month}" for month in (0, 2, 3, 4, 5, 6)]
    amounts = [f"{kind}_AMT{month}" for kind in ("BILL", "PAY") for month in range(1, 7)]
    limits = dict.fromkeys(["SEX", "EDUCATION", "MARRIAGE", *delays], 4)
    limits |= dict.fromkeys(["LIMIT_BAL", "AGE", *amounts], 80)
    frame = pd.DataFrame(
        {name: rng.integers(limit, size=row_count) for name, limit in limits.items()}
    )
    is_default = frame.PAY_0 + rng.normal(size=row_count) > 2
    return frame.assign(DefaultOnPaymentNextMonth=np.where(is_default, "Yes", "No"))


@pytest.mark.slow
def test_credit_guide_ends_with_proof_and_explanation(working_directory, monkeypatch):
    download = SimpleNamespace(frame=create_credit_table())
    monkeypatch.setattr("sklearn.datasets.fetch_openml", lambda **options: download)
    prepare_files, read_decision = read_code_blocks("docs/credit.md", "python")
    exec(prepare_files, namespace := {})
    short_training = [
        "train.epochs=1",
        "reg.lambda=1e-4",
        "train.weight_decay=0",
        "model.dropout=0",
    ]
    short_training += ["model.hidden=[6]", "tracking.plots=false"]
    for line in "".join(read_code_blocks("docs/credit.md", "sh")).replace("\\\n", "").splitlines():
        arguments = shlex.split(line, comments=True)[1:]
        assert main(arguments + short_training * (arguments[0] == "train")) == 0, line
    exec(read_decision, namespace)
    directions = json.loads(Path("credit/certificates/l1.json").read_text())["monotone"]
    assert len(directions) == 13 and directions["LIMIT_BAL"] == "decreasing"
    row = namespace["row"]
    log_odds = row.baseline + namespace["contributions"].sum()
    assert 1 / (1 + np.exp(-log_odds)) == pytest.approx(row.probability_Yes, abs=1e-5)


def test_readme_example_converges_under_lipschitz_constraint():
    torch.manual_seed(0)
    exec(read_code_blocks("README.md", "python")[0], namespace := {})
    x = namespace["x"]
    assert (namespace["model"](x) - x[:, :1].sin()).square().mean() < 0.01
    assert namespace["constraint"].compute_proven_constant() <= 1


def test_documentation_links_and_anchors_resolve():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            text = (page.parent / (file or page.name)).read_text("utf-8", "ignore")
            headings = (
                re.sub(r"[^\w -]", "", heading) for heading in re.findall(r"(?m)^#+ (.*)", text)
            )
            assert not anchor or anchor in [
                heading.lower().replace(" ", "-") for heading in headings
            ], page


def test_setuptools_discovers_every_package():
    distribution = apply_configuration(Distribution(), ROOT / "pyproject.toml")
    with contextlib.chdir(ROOT):
        distribution.set_defaults()
    package_paths = (path.parent.relative_to(ROOT) for path in ROOT.glob("dsn_cli/**/__init__.py"))
    expected = {".".join(path.parts) for path in package_paths}
    assert expected | {"dsn_cli.conf", "dsn_cli.experiments"} <= set(distribution.packages)
