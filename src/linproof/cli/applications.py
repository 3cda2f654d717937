"""The typer applications that hold the commands."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperCommand

from linproof.cli.parameters import Version

# Each command is a function in the module of the same name.
_COMMANDS = (
    "run",
    "plan",
    "tune",
    "bench",
    "inventory",
    "check",
    "config",
    "usage",
    "monitor",
    "burn",
    "report",
    "compare",
    "submit",
    "results",
    "doctor",
)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Mask typer's errors. They repeat unknown words, which may be a program's command with its credentials."""
        given = tuple(args)
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            # The class of these errors is click's or typer's own, depending on typer's version.
            if isinstance(message := getattr(error, "message", None), str):
                from linproof.core.credentials.masking import credentials_in, masked

                vars(error)["message"] = masked(message, credentials_in(given))
            raise


def _application() -> typer.Typer:
    return typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
    )


def _overview(version: Version = False) -> None:
    """Prove that a GPU node or cluster is fast and correct, with a GPU-native High-Performance Linpack."""


def linproof_application(asked: str | None) -> typer.Typer:
    """Load only the command that is `asked` for, if there is one, so that a health check does not load the solver."""
    application = _application()
    application.callback(no_args_is_help=True)(_overview)
    for name in [asked] if asked in _COMMANDS else _COMMANDS:
        application.command(name, cls=_Command)(getattr(import_module(f"linproof.cli.{name}"), name))
    if asked not in _COMMANDS:
        from linproof.cli import bind

        # This entry is for the help. `main` calls `bind` directly.
        application.command("bind", help=bind.SUMMARY)(lambda: bind.bind([]))
    return application


def drop_in_application(command: Callable[..., None]) -> typer.Typer:
    """Return an application that replaces another program, and so has no subcommands."""
    application = _application()
    application.command(cls=_Command)(command)
    return application
