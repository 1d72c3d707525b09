"""Finds the identifiers that a library can verify. They add to what the models find."""

import importlib
import ipaddress
import re
from collections.abc import Iterator

from stdnum import luhn

from framework.data.rendering.pseudonyms.spans import Span

STREETS = "Street", "St", "Road", "Rd", "Avenue", "Ave", "Lane", "Drive", "Boulevard", "Blvd", "Terrace", "Way"
_NATIONAL_NUMBERS = (
    *("be.nn", "br.cpf", "ca.sin", "ch.ssn", "cn.ric", "de.idnr", "es.dni", "es.nie", "fi.hetu", "fr.nir", "gb.nhs"),
    *("in_.aadhaar", "in_.pan", "it.codicefiscale", "kr.rrn", "mx.curp", "nl.bsn", "no.fodselsnummer", "pl.pesel"),
    *("se.personnummer", "tr.tckimlik", "us.ssn", "za.idnr"),
)
"""Modules of python-stdnum."""
_CODE = re.compile(r"(?<![\w.,])(?:\d{2,6}(?:[ .-]\d{2,7}){1,5}|[A-Z\d]+(?:-[A-Z\d]+)?)(?!\w|[.,]\d)", re.ASCII)
_SHORTEST_NUMBER = 9
_AMOUNT = re.compile(r"\d+\.\d+|\d{1,3}(\.\d{3})+|.*0 ?000")
_CARD_LENGTHS = range(12, 20)
_IP = re.compile(r"(?<![\w.])(?:\d{1,3}(?:\.\d{1,3}){3}|[\da-f]{1,4}(?::[\da-f]{0,4}){3,7})(?!\w|\.\d)", re.I | re.A)
_STREET = re.compile(rf"\b\d+ (?:[A-Z]\w+ ){{1,3}}(?:{'|'.join(STREETS)})\b")


def recognized(text: str) -> Iterator[Span]:
    import phonenumbers

    # Without a +, it reads a number as North American. The rule for `phone` has the forms of most other countries.
    for phone in phonenumbers.PhoneNumberMatcher(text, "US", leniency=phonenumbers.Leniency.POSSIBLE):
        if phone.number.extension or phonenumbers.is_valid_number(phone.number):
            yield Span(phone.start, phone.end, "phone")
    for kind, regex, is_valid in ("ip", _IP, as_ip), ("number", _CODE, _is_number), ("address", _STREET, bool):
        for match in regex.finditer(text):
            if is_valid(match[0]):
                yield Span(*match.span(), kind)


def as_ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Returns `None` also for an address that every machine has."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return None if address.is_loopback or address.is_unspecified else address


def _is_number(text: str) -> bool:
    """Whether it passes the check of a national number, or that of a card of any issuer."""
    compact = "".join(filter(str.isalnum, text))
    if len(compact) < _SHORTEST_NUMBER or _AMOUNT.fullmatch(text):
        return False
    if text.isdigit() and len(text) in _CARD_LENGTHS and luhn.is_valid(text):
        return True
    return any(importlib.import_module(f"stdnum.{name}").is_valid(text) for name in _NATIONAL_NUMBERS)
