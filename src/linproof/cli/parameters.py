"""Turning an options record into the parameters of a typer command."""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import typer

from linproof.core.errors import bad_usage
from linproof.core.logs import STDIN
from linproof.core.options import Option, Options, flag_of
from linproof.core.streams import put
from linproof.core.text import shown_command
from linproof.core.version import __version__

Asked = TypeVar("Asked", bound=Options)


def _print_version(asked: bool) -> None:
    if asked:
        put(sys.stdout, f"linproof {__version__}\n")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


def parameter(name: str, annotation: object, default: object = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _parameter_of(name: str, option: Option, default: object) -> inspect.Parameter:
    """Return a parameter that only collects words. The record checks them, as it does for a Python caller."""
    shown: dict[str, Any] = {"help": option.help, "metavar": option.metavar or None, "show_default": False}
    if option.is_argument:
        kind = str | None if default is None else list[str] | None
        return parameter(name, Annotated[kind, typer.Argument(**shown)])
    flags = filter(None, (flag_of(name), option.short_flag))
    declared = typer.Option(*flags, rich_help_panel=option.group, **shown)
    if not option.metavar:
        return parameter(name, Annotated[bool, declared], False)
    # A list, since typer would otherwise keep only the last value of a repeated flag.
    is_required = default is inspect.Parameter.empty
    return parameter(name, Annotated[list[str] | None, declared], default if is_required else None)


def command(
    kind: type[Asked],
    more: Sequence[inspect.Parameter] = (),
    prepare: Callable[[dict[str, Any]], None] = lambda given: None,
) -> Callable[[Callable[[Asked], int]], Callable[..., None]]:
    """Turn a function that takes an options record and returns an exit status into a command.

    `more` are parameters that the record does not have. `prepare` may change what was given before it is checked.
    """

    def decorate(work: Callable[[Asked], int]) -> Callable[..., None]:
        def run(**given: Any) -> None:
            prepare(given)
            raise typer.Exit(work(kind.from_command_line(given)))

        defaults, required = kind.defaults(), inspect.Parameter.empty
        parameters = [_parameter_of(name, each, defaults.get(name, required)) for name, each in kind.declared().items()]
        parameters += more
        run.__name__, run.__doc__ = work.__name__, work.__doc__
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        vars(run)["__signature__"] = inspect.Signature(parameters)
        return run

    return decorate


def stdin_if_no_files(given: dict[str, Any]) -> None:
    if not given["files"] and os.isatty(0):
        raise bad_usage("FILE", "No file is named.", "Name the files, or pipe their text in.")
    given["files"] = given["files"] or [STDIN]


_MORE_FILES = typer.Argument(
    metavar="[FILE]...", help="More files after --machine, as the shell gives for nodes/*.json.", hidden=True
)
MORE_FILES = parameter("more_files", Annotated[list[str] | None, _MORE_FILES])


def add_more_files(given: dict[str, Any]) -> None:
    """Add the arguments of MORE_FILES to those of --machine."""
    if more := given["more_files"]:
        # Words with a dash may be a program's command, whose credentials must not be reported as missing files.
        if not given["machine"] or any(word.startswith("-") for word in more):
            fix = "Put --machine before saved files, and --hosts before host names, with commas between them."
            raise bad_usage(shown_command(more)[:200], "It follows no option that takes it.", fix)
        given["machine"] = [*given["machine"], *more]
