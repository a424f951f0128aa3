"""A step is a function with its options. This turns what the user gave into a list of them."""

import functools
import inspect
from annotationlib import Format
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, overload

from prefect_chunks.engine.fingerprint.code import innermost
from prefect_chunks.engine.options import INHERITED, OF_FUNCTIONS, OF_STEPS, Options
from prefect_chunks.engine.porting import require_known
from prefect_chunks.engine.steps.importing import imported
from prefect_chunks.engine.steps.service import Service
from prefect_chunks.storage.errors import UsageError

ASYNC_CONCURRENCY = 16
signature_of = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
"""Also of a function whose annotations use names that are imported only for type checkers."""


@dataclass(frozen=True, repr=False)
class Function:
    """One of the user's functions, with the keyword arguments that it takes."""

    call: Callable[..., Any]
    """A class until the function is `built`."""
    kwargs: Mapping[str, Any]

    @property
    def is_class(self) -> bool:
        return inspect.isclass(innermost(self.call))

    @functools.cached_property
    def is_async(self) -> bool:
        return _is_async(innermost(self.call))

    @property
    def waits(self) -> bool:
        """Whether it is async, if need be behind a decorator that is not."""
        return self.is_async or _is_async(inspect.unwrap(innermost(self.call)))

    def built(self) -> Function:
        return Function(self.call(), self.kwargs) if self.is_class else self


@dataclass(frozen=True, repr=False, eq=False)
class Step:
    """Functions that are called in turn and stored as one. Made by `step`, or from plain ones."""

    name: str
    functions: tuple[Function, ...]
    given: Mapping[str, Any]
    """The options that differ from the defaults, or that the step is not to inherit."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Its values for options that neither it nor its job sets."""
    secrets: tuple[str, ...] = ()
    then: Step | None = None
    """A step that always follows it."""
    in_order: bool = False
    """Whether its results depend on earlier rows, so that one process makes all its calls in turn."""

    def __repr__(self) -> str:
        return f"<step {self.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The function itself, so that one decorated with `@step` can still be tried by hand."""
        return self.functions[0].call(*args, **{**self.options.fn_kwargs, **kwargs})

    @functools.cached_property
    def options(self) -> Options:
        return Options(**self.given)

    @functools.cached_property
    def service(self) -> Service | None:
        return next((call for call in self.calls if isinstance(call, Service)), None)

    @property
    def calls(self) -> list[Callable[..., Any]]:
        return [function.call for function in self.functions]

    @property
    def kwargs(self) -> dict[str, Any]:
        return {name: value for f in self.functions for name, value in f.kwargs.items()}

    @property
    def retries(self) -> int:
        return self.options.retries or 0

    @property
    def concurrency(self) -> int | None:
        waits = any(function.waits for function in self.functions)
        wanted = self.options.concurrency or (ASYNC_CONCURRENCY if waits else None)
        return None if self.in_order else wanted


@overload
def step(function: Callable[..., Any] | str, **options: Any) -> Step: ...
@overload
def step(function: None = None, **options: Any) -> Callable[[Callable[..., Any]], Step]: ...
def step(function: Any = None, **options: Any) -> Any:
    """A function with options of its own, whose results are stored on their own.

    Use it as `step(function, ...)` or as the decorator `@step(...)`. `name` defaults to the
    function's. The other options are those of a job that describe how a function is called.
    """
    require_known(options, ("name", *OF_STEPS))
    if function is None:
        return functools.partial(step, **options)
    name = options.pop("name", None)
    Options(**options)  # Refuses a wrong value where the step is written.
    function = imported(function) if isinstance(function, str) else function
    if isinstance(function, Step):
        return replace(function, name=name or function.name, given={**function.given, **options})
    if not callable(function):
        raise UsageError(f"step() takes a function or a class, not a {type(function).__name__}.")
    return Step(name or name_of(function), (Function(function, {}),), options)


def name_of(function: Any) -> str:
    target = innermost(function)
    if isinstance(target, Step):
        return target.name
    return str(getattr(target, "__name__", type(target).__name__)).strip("<>")


def _is_async(target: Any) -> bool:
    call = (target if inspect.isclass(target) else type(target)).__call__
    tests = inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return any(test(candidate) for test in tests for candidate in (target, call))


def resolve(transform: Any, job: Options) -> list[Step]:
    """The steps of a transform, each with all of its options and a name of its own.

    Plain functions that stand together are one step. No transform is one step without a function.
    """
    steps, plain = [], {name: getattr(job, name) for name in OF_FUNCTIONS}
    inherited = {name: getattr(job, name) for name in INHERITED}
    items = list(_flattened(transform))
    for explicit, group in groupby(items, lambda item: isinstance(item, Step)):
        if explicit:
            steps += [_with_job(item, inherited, job.fn_kwargs) for item in group]
        else:
            functions = tuple(Function(f, _accepted(f, job.fn_kwargs)) for f in group)
            name = "+".join(name_of(function.call) for function in functions)
            steps.append(Step(name, functions, inherited | plain))
    _require_taken(job.fn_kwargs, [f for one in steps for f in one.functions], "the transform")
    ignored = [name for name, value in plain.items() if value != getattr(Options(), name)]
    if items and ignored and all(isinstance(item, Step) for item in items):
        raise UsageError(
            f"The job's {ignored[0]} describes its plain functions, and it has none. Give it to the "
            f"step, as in step({steps[-1].name}, {ignored[0]}=...)."
        )
    return list(_uniquely_named(steps)) or [Step("concatenate", (), inherited)]


def _flattened(transform: Any) -> Iterator[Any]:
    if transform is None or (isinstance(transform, str) and transform.lower() in ("", "none")):
        return
    if isinstance(transform, str):
        yield from _flattened(imported(transform))
    elif isinstance(transform, list | tuple):
        yield from (found for item in transform for found in _flattened(item))
    elif callable(transform):
        yield transform
        yield from _flattened(transform.then if isinstance(transform, Step) else None)
    else:
        raise UsageError(
            f"The transform is a {type(transform).__name__}. Give a function, a class, a step, a "
            "string such as 'module:name', a list of these, or None."
        )


def _with_job(given: Step, inherited: dict[str, Any], fn_kwargs: Mapping[str, Any]) -> Step:
    own, (call,) = given.options.fn_kwargs, given.calls
    function = Function(call, _accepted(call, {**fn_kwargs, **own}))
    _require_taken(own, [function], f"the step {given.name}")
    of_job = {k: v for k, v in inherited.items() if v != getattr(Options(), k)}
    options = {**given.defaults, **of_job, **given.given, "fn_kwargs": {}}
    return replace(given, functions=(function,), given=options)


def _uniquely_named(steps: list[Step]) -> Iterator[Step]:
    seen: Counter[str] = Counter()
    for one in steps:
        seen[one.name] += 1
        yield one if seen[one.name] == 1 else replace(one, name=f"{one.name}_{seen[one.name]}")


def _require_taken(kwargs: Mapping[str, Any], functions: Sequence[Function], whose: str) -> None:
    if unused := [name for name in kwargs if not any(name in f.kwargs for f in functions)]:
        raise UsageError(
            f"fn_kwargs has {unused[0]!r}, which {whose} does not take. For a class, they go "
            "to __call__; give arguments to __init__ with functools.partial."
        )


def _accepted(function: Any, fn_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    target = innermost(function)
    call = target.__call__ if inspect.isclass(target) else function
    try:
        parameters = signature_of(call, follow_wrapped=False).parameters
        if all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in list(parameters.values())[1:]):
            parameters = signature_of(call).parameters  # A decorator passes them on.
    except TypeError, ValueError:
        return dict(fn_kwargs)
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in fn_kwargs.items() if takes_all or name in parameters}
