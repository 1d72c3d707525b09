"""Validates settings against type annotations, and instantiates the components that a `_target_` names."""

import dataclasses
import difflib
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

from hydra.utils import get_object, instantiate
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from framework.config.settings import Component
from framework.errors import UserError

T = TypeVar("T")
_UNPARSED = {"int_parsing": "a valid integer", "float_parsing": "a valid number", "bool_parsing": "a valid boolean"}
"""What a value must be, for the types of pydantic error whose own message says too much."""


@overload
def checked(annotation: type[T], value: Any, key: str) -> T: ...
@overload
def checked(annotation: Any, value: Any, key: str) -> Any: ...
def checked(annotation: Any, value: Any, key: str) -> Any:
    """Converts `value`, the setting at `key`, to its annotated type, or says what is wrong with it."""
    try:
        adapter = TypeAdapter(annotation)
    except PydanticUserError:
        adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise UserError(_explain(error, annotation, value, key)) from None


def build(base: type[T], component: Component, key: str, **extra: Any) -> T:
    """Instantiates the component at `key`, which must be a `base`. `extra` are arguments that no config gives."""
    target = _target(component, key)
    arguments = _checked_arguments(target, component, key, extra)
    try:
        built = target(**arguments, **extra)
    except ValueError as error:
        raise UserError(f"{key}: {error}") from None
    if not isinstance(built, base):
        raise UserError(f"{key}._target_={component['_target_']} is not a {base.__name__}; subclass it.")
    return built


def imported(name: str, key: str) -> Any:
    """Imports the object with the qualified `name`, which is the setting at `key`."""
    try:
        return get_object(name)
    except (ImportError, ValueError) as error:
        raise UserError(
            f"{key}={name} cannot be imported: {error.__cause__ or error}. "
            "Its module must be installed, or lie in the working folder."
        ) from None


def unknown_key(key: str, known: Iterable[str] = (), listed: bool = True) -> str:
    """Returns the error message for an unknown `key`, with the closest `known` name or, if `listed`, all."""
    section, _, name = key.rpartition(".")
    names = sorted(known)
    message = f"There is no setting {key}."
    if close := difflib.get_close_matches(name, names, n=1):
        return f"{message} Did you mean {_join(section, close[0])}?"
    return f"{message} {section or 'The top level'} has: {', '.join(names)}." if names and listed else message


def _target(component: Component, key: str) -> Callable[..., Any]:
    if "_target_" not in component:
        raise UserError(f"{key} has settings but no _target_. Choose it in its group, or give it a _target_.")
    return imported(component["_target_"], f"{key}._target_")


def _checked_arguments(
    target: Callable[..., Any], component: Component, key: str, extra: Mapping[str, Any]
) -> dict[str, Any]:
    try:
        signature = inspect.signature(target, eval_str=True)
    except NameError:  # An annotation names something that is imported for type checkers only.
        signature = inspect.signature(target)
    parameters = {
        name: parameter
        for name, parameter in signature.parameters.items()
        if name not in extra and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    arguments = {name: value for name, value in component.items() if name != "_target_"}
    for name, value in arguments.items():
        if name not in parameters and not takes_any:
            raise UserError(unknown_key(f"{key}.{name}", parameters))
        annotation = parameters[name].annotation if name in parameters else signature.empty
        if isinstance(value, dict) and "_target_" in value:
            arguments[name] = instantiate(value)
        elif annotation is not signature.empty and not isinstance(annotation, str):
            arguments[name] = checked(annotation, value, f"{key}.{name}")
    for name, parameter in parameters.items():
        if name not in arguments and parameter.default is parameter.empty:
            raise UserError(f"{key}.{name} is missing, and {component['_target_']} needs it.")
    return arguments


def _explain(error: ValidationError, annotation: Any, root: Any, root_key: str) -> str:
    """Formats a validation error as one line per key. A union reports once per member, so those are joined."""
    lines: list[str] = []
    expected: dict[str, list[str]] = {}
    for problem in error.errors():
        key, value = _locate(problem["loc"], root, root_key)
        if problem["type"] == "unexpected_keyword_argument":
            _, section = _locate(problem["loc"][:-1], root, root_key)
            siblings = section.keys() - {problem["loc"][-1]} if isinstance(section, dict) else ()
            lines.append(unknown_key(key, _field_names(annotation, problem["loc"][:-1]) or siblings))
        elif problem["type"] == "missing" and isinstance(value, dict):
            lines.append(f"{_join(key, str(problem['loc'][-1]))} is missing.")
        elif problem["type"] != "is_instance_of" or error.error_count() == 1:
            requirement = problem.get("ctx", {}).get("error") or _UNPARSED.get(problem["type"], problem["msg"])
            setting = f"{key}={'null' if value is None else value}"
            expected.setdefault(setting, []).append(str(requirement).removeprefix("Input should be "))
    lines += [f"{setting} must be {', or '.join(dict.fromkeys(each))}." for setting, each in expected.items()]
    return "\n".join(lines)


def _locate(path: Sequence[int | str], value: Any, key: str) -> tuple[str, Any]:
    """Follows pydantic's path to a key and its value. The path also names the members of unions, which are skipped."""
    for part in path:
        is_key = isinstance(value, dict) and part in value
        is_entry = isinstance(value, list) and part in range(len(value)) and isinstance(value[int(part)], dict)
        if is_key or is_entry:
            key = _join(key, str(part))
            value = value[part]
    return key, value


def _field_names(annotation: Any, path: Sequence[int | str]) -> list[str]:
    """The fields of the dataclass at a path through dataclasses and lists, or none if the path leads elsewhere."""
    for part in path:
        if dataclasses.is_dataclass(annotation):
            annotation = typing.get_type_hints(annotation).get(str(part))
        else:
            annotation = next(iter(typing.get_args(annotation)), None) if isinstance(part, int) else None
    return [field.name for field in dataclasses.fields(annotation)] if dataclasses.is_dataclass(annotation) else []


def _join(section: str, name: str) -> str:
    return f"{section}.{name}" if section else name
