"""Runs a blocking sweep in the main thread, which receives signals, while a test acts on it."""

from concurrent.futures import ThreadPoolExecutor


def run_with_scenario(run_sweep, scenario, sweep):
    """Return the result of `run_sweep()`. If `scenario()` raises, `sweep` is stopped."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(scenario)
        future.add_done_callback(lambda _: future.exception() and sweep.stop_marker.touch())
        result = run_sweep()
        future.result()
    return result
