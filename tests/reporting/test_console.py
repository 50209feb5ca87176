"""Tests of the results that `dsn train` prints."""

import pytest

from dsn_cli.config import Config
from dsn_cli.reporting.console import is_eta_informative, print_results

METRICS = dict.fromkeys(
    ("loss/train", "loss/objective", "error/rmse_train", "knots/total", "knots/mean"), 1.0
) | {"certificate/eta_max": 1.01}


@pytest.mark.parametrize(
    ("settings", "is_informative", "is_printed"),
    [
        ({"train": {"finish": 10}}, True, True),
        ({}, True, False),
        ({"train": {"weight_decay": 0.1}}, False, False),
        ({"data": {"name": "csv", "path": "a.csv"}}, False, False),
        ({"data": {"name": "photos", "path": "a"}, "model": {"name": "denoiser"}}, False, False),
    ],
)
def test_eta_is_printed_only_after_refinement_of_eq_17(
    settings, is_informative, is_printed, capsys
):
    print_results(METRICS, config := Config(**settings))
    assert is_eta_informative(config) == is_informative
    assert ("max |η|    1.01" in capsys.readouterr().out) == is_printed


@pytest.mark.parametrize("bound", [0.0, 1e-3])
@pytest.mark.parametrize("constant", [None, 1.0])
def test_constant_model_is_reported_with_its_remedies(bound, constant, capsys):
    print_results(METRICS | {"lipschitz/theorem1": bound}, Config(lipschitz={"max": constant}))
    output = capsys.readouterr().out
    assert ("The model is constant" in output) == (bound == 0)
    assert ("raise lipschitz.max" in output) == (bound == 0 and constant is not None)
