"""Proven bounds and certified accuracy. `docs/bounds.md` lists a certificate's keys."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dsn_cli.data.splits import Dataset
from dsn_cli.files import write_json
from dsn_cli.lipschitz.bounds.analysis import Analysis
from dsn_cli.lipschitz.bounds.search import MAX_SEARCH_ROWS
from dsn_cli.lipschitz.bounds.theorem1 import compute_theorem1_log10
from dsn_cli.lipschitz.norms import from_log10
from dsn_cli.lipschitz.robustness.assessment import (
    Robustness,
    assess_robustness,
    compute_fraction_above,
)
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.networks.network import Network
from dsn_cli.tasks.slope_certificate import certify_columns

FORMAT = 1
_MAX_PAIR_BOUND_CLASSES = 128  # with more classes, the certificate omits `pair_bounds`


@dataclass(frozen=True)
class CertifyOptions:
    """The arguments of `dsn certify`."""

    norm: str
    quick: bool
    radii: dict[str, float]  # keyed by their command-line text; empty selects default radii
    attack_samples: int | None
    report_progress: Callable[[str], object]


@dataclass(frozen=True)
class Certificate:
    """The result of `dsn certify`."""

    content: dict[str, Any]  # the JSON document
    robustness: Robustness | None = None  # each sample's radii, for a classifier
    remark: str | None = None  # printed after the bounds


def remove_link(network: Network) -> Network:
    """Return `network`, or with a log link a network that shares its modules and omits exp."""
    if network.interface.link == "identity":
        return network
    interface = replace(network.interface, link="identity")
    return Network(network.body, interface, network.input_scaling, network.output_scaling).eval()


def certify_network(
    network: Network, dataset: Dataset, options: CertifyOptions
) -> tuple[Certificate, Analysis]:
    """Return the upper and lower bounds of `network`, and the analysis that proved them.

    With a log link, they are the bounds of the prediction's logarithm.
    """
    shape = network.interface.input_shape
    graph = build_graph(remove_link(network), shape)
    analysis = Analysis(graph, options.norm, options.quick)
    options.report_progress("Proving upper bounds…")
    bounds = analysis.compute_bounds()
    options.report_progress("Searching for the maximum slope…")
    inputs = dataset.input_scaling.denormalize(dataset.splits["train"].inputs[:MAX_SEARCH_ROWS])
    witness = analysis.find_lower_bound(inputs)
    eq15 = analysis.run_method(
        "eq15", lambda: compute_theorem1_log10(build_graph(network.body, shape))
    )
    content = {
        "format": FORMAT,
        "norm": options.norm,
        "upper": min(bounds.values()),
        "lower": witness.slope,
        "bounds": {method: bound for method, bound in bounds.items() if bound < math.inf},
        "bounds_log10": analysis.log_bounds,
        "eq15": None if eq15 is None else from_log10(eq15),
        "eq15_log10": eq15,
        "layers": [{"name": name, "factor": factor} for name, factor in analysis.layer_factors],
        "failures": dict(analysis.failures),
        "accuracy": None,
        "certified_accuracy": {},
        "witness": {
            "input": witness.point.reshape(shape).tolist(),
            "direction": witness.direction.reshape(shape).tolist(),
        },
    }
    content |= certify_columns(network, graph, dataset.splits["train"].inputs, options.quick)
    return Certificate(content), analysis


def certify_classifier(network: Network, dataset: Dataset, options: CertifyOptions) -> Certificate:
    """Return the bounds with the certified and attacked accuracy.

    The accuracies are for the test split, or else the validation split, or else the training split.
    """
    certificate, analysis = certify_network(network, dataset, options)
    name = next(name for name in ("test", "val", "train") if name in dataset.splits)
    split = dataset.splits[name]
    options.report_progress(f"Certifying and attacking the {name} split…")
    inputs = dataset.input_scaling.denormalize(split.inputs)
    robustness = assess_robustness(network, analysis, inputs, split.targets, options.attack_samples)
    accuracies = _compute_accuracies(robustness, options.radii or _choose_default_radii(robustness))
    content = certificate.content | {"split": name, "failures": analysis.failures} | accuracies
    return Certificate(content, robustness)


def _choose_default_radii(robustness: Robustness) -> dict[str, float]:
    """Return m/2, m and 2m, for the median certified radius m rounded to one digit."""
    radii = robustness.certified_radii
    radii = radii[radii.isfinite() & (radii > 0)]
    median = float(f"{radii.median():.1g}") if len(radii) else 1.0
    return {f"{eps:g}": eps for eps in (median / 2, median, 2 * median)}


def _compute_accuracies(robustness: Robustness, radii: dict[str, float]) -> dict[str, Any]:
    def compute_fractions(sample_radii: Any) -> dict[str, float]:
        return {text: compute_fraction_above(sample_radii, eps) for text, eps in radii.items()}

    certified_radii, pair_bounds = robustness.certified_radii, robustness.pair_bounds
    includes_pairs = len(pair_bounds) <= _MAX_PAIR_BOUND_CLASSES
    return {
        "samples": len(certified_radii),
        "accuracy": compute_fraction_above(certified_radii, 0),
        "certified_accuracy": compute_fractions(certified_radii),
        "attacked_samples": len(robustness.attack_radii),
        "attacked_accuracy": compute_fractions(robustness.attack_radii),
        "certified_where_attacked": compute_fractions(certified_radii[robustness.attacked_rows]),
        "pair_bounds": pair_bounds.tolist() if includes_pairs else None,
    }


def write_certificate(path: Path, certificate: dict[str, Any]) -> None:
    """Write `certificate` as JSON. Non-finite numbers become null."""
    write_json(path, json.loads(json.dumps(certificate), parse_constant=lambda _: None))
