"""Importing this module sets up the fork server's process. No other process may import it.

It runs no torch operation or kernel, because a thread pool does not survive a fork.
"""

import atexit
import gc
import os
import signal
from importlib import import_module

from dsn_cli.startup import tune_process

# A signal to the process group must not end the server, which reports the workers' exit codes.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
tune_process()
for module_name in (
    "dsn_cli.sweeps.launch.fork_server",
    "dsn_cli.runs.job",
    "dsn_cli.reporting.run_plots",
    "dsn_cli.kernels.cpu",
    "sklearn.datasets",
    "sklearn.metrics",
):
    import_module(module_name)
# Numba would load the implementations of its built-in functions at the first kernel call.
import_module("numba.core.registry").cpu_target.target_context.refresh()
gc.freeze()  # a collection in a worker would copy every page that holds an object
# Unloading torch would keep the command's output open for longer. Workers do not inherit this.
atexit.register(os._exit, 0)
