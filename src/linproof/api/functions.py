"""Making a public function from one that takes a command's options."""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar, cast

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.files import Document
from linproof.core.options import Options, bad_value
from linproof.core.outputs import Outputs
from linproof.workloads.measurement import OnProgress

if TYPE_CHECKING:
    pass


Asked = TypeVar("Asked", bound=Options)
Found = TypeVar("Found")
Returned = TypeVar("Returned")
Written = TypeVar("Written", bound=Document)


class Answer(NamedTuple, Generic[Found, Returned]):
    """The outcome of a function. Its output files are checked, but not yet written."""

    # The input of the command line's text, which says more than the JSON.
    found: Found
    # Makes what the Python function returns.
    record: Callable[[], Returned]
    # Writes the output files, and then this text to stdout.
    write: Callable[[str | bytes], None]


class Function(Protocol[Asked, Found, Returned]):
    # The command line calls this.
    with_options: Callable[[Asked, OnProgress], Answer[Found, Returned]]

    def __call__(self, *arguments: object, progress: OnProgress | None = None, **options: object) -> Returned: ...


def public(
    kind: type[Asked],
) -> Callable[[Callable[[Asked, OnProgress], Answer[Found, Returned]]], Function[Asked, Found, Returned]]:
    """Turn a function that takes an options record into one that takes the record's fields as arguments."""
    argument = next((name for name, option in kind.declared().items() if option.is_argument), None)
    takes_many = argument is not None and kind.defaults().get(argument, ()) == ()

    def decorate(work: Callable[[Asked, OnProgress], Answer[Found, Returned]]) -> Function[Asked, Found, Returned]:
        @wraps(work, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def function(*arguments: object, progress: OnProgress | None = None, **options: object) -> Returned:
            try:
                if len(arguments) > (0 if argument is None or argument in options else math.inf if takes_many else 1):
                    raise bad_usage(work.__name__, "It has too many positional arguments.", "Pass options by name.")
                if not (progress is None or callable(progress)):
                    raise bad_value("progress", progress, "a function", "Pass one that takes a linproof.Progress.")
                if argument and arguments:
                    options[argument] = arguments if arguments[1:] else arguments[0]
                answer = work(kind.parse(**options), progress or (lambda progress: None))
                answer.write("")
                return answer.record()
            except LinproofError as error:
                in_python_terms(kind, error)
                raise

        vars(function).update(with_options=work, __signature__=_signature(kind, takes_many))
        return cast(Function[Asked, Found, Returned], function)

    return decorate


def in_python_terms(kind: type[Options], error: LinproofError) -> LinproofError:
    """Change an error so that it names arguments in place of flags."""
    error.args = error.findings = tuple(each.rewritten(kind.with_argument_names) for each in error.findings)
    return error


def _signature(kind: type[Options], takes_many: bool) -> inspect.Signature:
    parameter, defaults = inspect.Parameter, kind.defaults()
    parameters = []
    for name, option in kind.declared().items():
        if option.is_argument and takes_many:
            parameters.append(parameter(name, parameter.VAR_POSITIONAL))
        else:
            passed_as = parameter.POSITIONAL_OR_KEYWORD if option.is_argument else parameter.KEYWORD_ONLY
            parameters.append(parameter(name, passed_as, default=defaults.get(name, parameter.empty)))
    parameters.append(parameter("progress", parameter.KEYWORD_ONLY, default=None))
    return inspect.Signature(sorted(parameters, key=lambda each: each.kind))


def answer_of(
    found: Found, document: Callable[[], Written], outputs: Outputs, **more: Callable[[], str]
) -> Answer[Found, Written]:
    document = cache(document)
    return Answer(found, document, partial(outputs.write, json=lambda: document().to_json(), **more))
