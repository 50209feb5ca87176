"""Keeps the results of long benchmarks in files, so that they can be computed in parts."""

import json
import statistics


def compute_mean_results(evaluate, name, seeds, directory=None):
    """Return the means over `seeds` of the dicts `evaluate(seed)`.

    With a `directory`, each result is stored there under `name`, and is not computed again.
    """
    results = []
    for seed in seeds:
        path = directory and directory / f"{name}_{seed}.json"
        if path and path.exists():
            results.append(json.loads(path.read_text()))
            continue
        results.append(evaluate(seed))
        if path:
            path.write_text(json.dumps(results[-1]))
    return {key: statistics.fmean(result[key] for result in results) for key in results[0]}
