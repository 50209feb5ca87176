"""Entry point of the `dsn` command: parses the arguments and dispatches to a subcommand."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from dsn_cli.cli import COMMANDS
from dsn_cli.errors import EXIT_INTERRUPTED, DsnError
from dsn_cli.startup import tune_process

_COMMANDS_WITH_TRUST = ("train", "resume", "inspect", "certify", "predict", "export", "report")


def _build_top_parser() -> argparse.ArgumentParser:
    command_list = "\n".join(f"  {name:9}{description}" for name, description in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="dsn",
        usage="dsn COMMAND [ARGUMENT ...]",
        description=f"Experiments with deep spline networks.\n\ncommands:\n{command_list}",
        epilog="Start with `dsn train`. `dsn COMMAND --help` lists its options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.add_argument(
        "command", nargs="?", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run `dsn` and return the exit code.

    Args:
        argv: the arguments after the program name. If None, `sys.argv` is used and the process-wide
            settings of `tune_process` are applied.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # λ and η must not crash an ASCII log
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv is None:
        tune_process()
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] in (["-sc"], ["--shell-completion"]):  # as Hydra's scripts call it
        arguments.insert(0, "train")
    parser = _build_top_parser()
    top_args = parser.parse_args(arguments[:1])
    if top_args.version:
        from importlib.metadata import version

        print("dsn", version("dsn-cli"))
        return 0
    if top_args.command is None:
        parser.print_help()
        return 0
    command = import_module(f"dsn_cli.cli.{top_args.command}")
    parser = argparse.ArgumentParser(
        prog=f"dsn {top_args.command}",
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    if top_args.command in _COMMANDS_WITH_TRUST:
        parser.add_argument("--trust", action="store_true", help="execute code that the run names")
    args = parser.parse_intermixed_args(arguments[1:])
    if getattr(args, "trust", False):
        from dsn_cli.trust import TRUST_VARIABLE

        os.environ[TRUST_VARIABLE] = "1"
    try:
        return command.main(args)
    except BrokenPipeError:  # as in `dsn inspect RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (DsnError, OSError) as error:
        print(f"dsn: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("dsn: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
