"""Serves the MLflow UI on the loopback address, and links to the newest runs."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading

from dsn_cli.errors import DsnError
from dsn_cli.runs.signals import handle_stop_signals
from dsn_cli.tracking.client import connect_to_store, update_shared_view
from dsn_cli.tracking.runs_table import format_table_fragment
from dsn_cli.tracking.stores import is_server, parse_sqlite_path, strip_credentials

HOST, DEFAULT_PORT = "127.0.0.1", 5000


def show_runs(uri: str, port: int | None) -> None:
    """Serve the UI of the store `uri` until interrupted, or print a link if it is a server.

    If `port` is None, `DEFAULT_PORT` or any free port is used.
    """
    if (path := parse_sqlite_path(uri)) and not path.exists():
        raise DsnError(f"There is no {path}. Run `dsn train` first, or change to its directory.")
    with connect_to_store(uri) as client:
        experiments = {entry.experiment_id: entry for entry in client.search_experiments()}
        newest_runs = client.search_runs(list(experiments), max_results=1)
        experiment_id = (
            newest_runs[0].info.experiment_id if newest_runs else next(iter(experiments))
        )
        has_shared_view = update_shared_view(client, experiments[experiment_id])
    # The local server stores the columns in the browser, so it needs no shared view.
    page_path = "/" + format_table_fragment(experiment_id, is_server(uri) and has_shared_view)
    if not is_server(uri):
        _serve_ui(uri, _find_free_port(port), page_path)
        return
    print(f"The runs are on your server: {strip_credentials(uri).rstrip('/')}{page_path}")
    if has_shared_view:
        print(
            'To keep the metric columns after a reload or Back, press "Override saved view" once.\n'
            'The link "Table of runs" on each run\'s page also restores them.'
        )


def _find_free_port(requested_port: int | None) -> int:
    for port in [DEFAULT_PORT, 0] if requested_port is None else [requested_port]:
        with (
            contextlib.suppress(OSError, OverflowError),
            socket.create_server((HOST, port)) as listener,
        ):
            return listener.getsockname()[1]
    raise DsnError(f"Port {requested_port} is in use or not allowed. Choose another with --port.")


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _serve_ui(uri: str, port: int, page_path: str) -> None:
    # One worker and no job runner: a fifth of the memory and half the start-up time.
    options = ["--app-name=dsn", "--workers=1", f"--host={HOST}", f"--port={port}"]
    environment = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    stop_event, is_announced = threading.Event(), False
    print("Starting the MLflow UI…", flush=True)
    with tempfile.TemporaryFile("w+") as log_file, handle_stop_signals(stop_event.set):
        command = [sys.executable, "-m", "mlflow", "server", *options]
        server = subprocess.Popen(
            command, env=os.environ | environment, stdout=log_file, stderr=log_file
        )
        if hasattr(signal, "SIGHUP"):  # Windows has none
            signal.signal(signal.SIGHUP, lambda *_: stop_event.set())
        try:
            while not stop_event.wait(0.2):
                if server.poll() is not None:
                    log_file.seek(0)
                    raise DsnError(f"The MLflow UI stopped:\n{log_file.read()[-600:]}")
                if not is_announced and _is_listening(port):
                    is_announced = True
                    print(f"Open http://{HOST}:{port}{page_path}\nCtrl-C stops it.", flush=True)
        finally:
            server.terminate()  # it forwards the signal to its worker
            server.wait()
