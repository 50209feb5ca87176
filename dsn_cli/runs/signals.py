"""Converts SIGINT and SIGTERM into a request to stop at the next step."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def handle_stop_signals(request_stop: Callable[[], object]) -> Iterator[None]:
    """Call `request_stop` on SIGINT or SIGTERM within the block.

    A second SIGINT raises `KeyboardInterrupt`.
    """

    def handle_signal(signal_number: int, _: object) -> None:
        request_stop()
        if signal_number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
