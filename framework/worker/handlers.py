"""Connects each type of command with the method that executes it."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from framework.protocol.messages import Command, Reply

Handler = Callable[[Any], Reply[Any] | None]
Method = TypeVar("Method", bound=Callable[..., Reply[Any] | None])


def handler(method: Method) -> Method:
    """Marks a method as the one that executes the type with which its argument `command` is annotated."""
    vars(method)["command_type"] = method.__annotations__["command"]
    return method


def handlers_of(*services: object) -> dict[type[Command], Handler]:
    return {
        method.command_type: method.__get__(service)
        for service in services
        for _, method in inspect.getmembers(type(service), lambda member: hasattr(member, "command_type"))
    }
