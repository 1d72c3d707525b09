"""The first frames on a link, in which the sites exchange and compare the settings that they must agree on."""

import json
from collections.abc import Mapping
from typing import Any

from framework.errors import Refused
from framework.link.frames import Frame
from framework.link.gateway import Gateway

PROTOCOL = 5


def greet(gateway: Gateway, terms: Mapping[str, Any]) -> dict[str, Any]:
    """Sends this site's `terms`, which are plain JSON, and returns the other's."""
    gateway.send(Frame("hello", {"protocol": PROTOCOL, **terms}))
    theirs = gateway.receive().fields
    if (protocol := theirs.pop("protocol", None)) != PROTOCOL:
        gateway.close()
        raise Refused(other_release(gateway.peer, protocol))
    return theirs


def other_release(peer: str, protocol: object) -> str:
    """The message for a site whose protocol is not this one's. Releases with the same protocol work together."""
    age = "an older" if isinstance(protocol, int) and protocol < PROTOCOL else "a newer"
    return (
        f"The {peer} runs {age} release of Horseshoe: the link's protocol is {PROTOCOL} here and "
        f"{protocol!s:.20} there. Install the same one at both sites, as `horseshoe --version` shows it."
    )


def compare(gateway: Gateway, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """Raises `Refused` if the terms differ."""
    ours = json.loads(json.dumps(ours))
    if different := [key for key in {**ours, **theirs} if theirs.get(key) != ours.get(key)]:
        gateway.close()  # so that the other site gets our terms, and can say the same
        details = "; ".join(
            f"{key:.80} is {ours.get(key)} here and {theirs.get(key)!s:.80} there" for key in different[:6]
        )
        raise Refused(f"The edge and the cloud disagree: {details}.")
