"""Train a deep spline network and log it to MLflow; with -m, one for each combination of values.

examples:
  dsn train
  dsn train data=fashion_mnist 'model.hidden=[256,128]' train.epochs=10
  dsn train data=csv data.path=penguins.csv data.target=species
  dsn train experiment=s_shape
  dsn train -m 'reg.lambda=logspace(1e-5,1e-1,5)' 'seed=range(3)'
  dsn train -m 'reg.lambda=tag(log,interval(1e-5,1))' search.trials=30
  dsn train -m experiment=lambda_sweep data=wine
  dsn train --config-dir conf data=mine
"""

import argparse
from typing import TYPE_CHECKING

from dsn_cli.cli import COMMANDS
from dsn_cli.errors import DsnError

if TYPE_CHECKING:
    from dsn_cli.sweeps.plan import Plan

_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `dsn train` to `parser`."""
    add_argument = parser.add_argument
    add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    add_argument("-m", "--multirun", action="store_true", help="sweep over a,b,c values")
    add_argument(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        metavar="DIR",
        help="extra config groups",
    )
    add_argument("-p", "--package", metavar="KEY", help="with --cfg, print only this key")
    add_argument("--resolve", action="store_true", help="with --cfg, resolve each ${...}")
    add_argument = parser.add_mutually_exclusive_group().add_argument
    add_argument(
        "-c", "--cfg", choices=["job", "hydra", "all"], help="print the config and do not train"
    )
    add_argument(
        "-i",
        "--info",
        nargs="?",
        const="all",
        choices=_INFO_TOPICS,
        metavar="TOPIC",
        help=", ".join(_INFO_TOPICS),
    )
    add_argument("-sc", "--shell-completion", metavar="install=SHELL", help="for bash, zsh or fish")
    # The help depends on the overrides, so it is printed after all arguments are parsed.
    add_argument = parser.add_argument_group("help", conflict_handler="resolve").add_argument
    add_argument(
        "-h", "--help", action="store_const", const=parser, help="show help for the given choices"
    )


def main(args: argparse.Namespace) -> int:
    """Run `dsn train` and return the exit code."""
    if (parser := args.help) is not None:
        from dsn_cli.compose.usage import format_settings_help

        parser.epilog = format_settings_help(args.overrides)
        parser.print_help()
        parser.exit()

    from dsn_cli.compose import hydra_flags
    from dsn_cli.sweeps.plan import make_plan

    if args.shell_completion:
        hydra_flags.run_shell_completion(args.shell_completion, COMMANDS)
        return 0
    if (args.resolve or args.package) and not args.cfg:
        raise DsnError("--resolve and --package go with --cfg. Add --cfg job.")
    plan = make_plan(args.overrides, args.multirun, args.config_dir)
    if args.cfg == "job":
        hydra_flags.print_configs([job.config for job in plan.jobs], args.package)
    elif args.cfg or args.info:
        hydra_overrides = [
            override for override in args.overrides if override.lstrip("+~").startswith("hydra")
        ]
        hydra_overrides += plan.jobs[0].overrides
        if args.info:
            hydra_flags.print_info(args.info, hydra_overrides, args.config_dir)
        else:
            hydra_flags.print_tree(
                args.cfg,
                args.package,
                args.resolve,
                hydra_overrides,
                args.config_dir,
                plan.sweep_path,
            )
    elif plan.sweep_path is not None:
        from dsn_cli.sweeps.sweep import start_sweep

        return start_sweep(plan)
    else:
        return _train_single_run(plan)
    return 0


def _train_single_run(plan: Plan) -> int:
    from dsn_cli.cli.single_run import train_run
    from dsn_cli.runs.directory import RunDirectory
    from dsn_cli.tracking.stores import resolve_store_uri

    (job,) = plan.jobs
    RunDirectory(job.path).check_unused()
    return train_run(
        job.config,
        resolve_store_uri(),
        lambda: RunDirectory.create(job.path, job.config, plan.name, job.overrides),
    )
