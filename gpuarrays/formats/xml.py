"""XML as scanners write it, parsed safely. Elements lose their namespaces and prefixes."""

import re
from contextlib import suppress
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from gpuarrays.formats import text
from gpuarrays.formats.base import UnreadableError

LONGEST = 1 << 28
"""In bytes. The OME-XML of a screen lists every plane, and can reach tens of megabytes."""
_MOST_ELEMENTS = 1 << 21
_DEEPEST = 256
_PROLOG_LENGTH = 1 << 16

_FORBIDDEN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufeff\ufffe\uffff]")
_DECLARATION = re.compile(r"\A[^<]*(<\?xml[^<>]*>[^<]*)?")
_COMMENT = re.compile(r"<!--.*?(-->|\Z)", re.DOTALL)
_START_TAG = re.compile(r"<([A-Za-z][\w.:-]*+)([^<>]*)")
_CONTROL_REFERENCE = re.compile(r"&#(x0*1?[0-9a-f]|0*([12]?[0-9]|3[01]));", re.IGNORECASE)
_BARE_AMPERSAND = re.compile(r"&(?!(amp|lt|gt|quot|apos|#[0-9]+|#x[0-9a-fA-F]+);)")


class InvalidXmlError(UnreadableError):
    """The text does not parse, or does not describe the file that holds it."""


def parse(written: str) -> Element:
    """The root element. A DOCTYPE is refused, so no entity is ever expanded or fetched."""
    if len(written) > LONGEST:
        raise InvalidXmlError(f"its XML has over {LONGEST} bytes, which is the limit")
    # The declaration goes, with whatever precedes it. Akoya declares UTF-16, and writes UTF-8.
    # Its line breaks stay, so that an error names the right line.
    document = _DECLARATION.sub(
        lambda found: "\n" * found[0].count("\n"), _FORBIDDEN.sub("", written)
    )
    with suppress(expat.ExpatError):
        return _Tree().of(document)
    try:  # Some writers paste what the operator typed, and escape nothing.
        return _Tree().of(_BARE_AMPERSAND.sub("&amp;", _CONTROL_REFERENCE.sub(" ", document)))
    except expat.ExpatError as error:
        raise InvalidXmlError(f"its XML is not valid ({error})") from None


def peek(written: str) -> Element:
    """The root without its children, even if they are damaged. Its tag is empty if it is absent."""
    prolog = _COMMENT.sub("", _FORBIDDEN.sub("", written[:_PROLOG_LENGTH]))
    if not (found := _START_TAG.search(prolog)):
        return Element("")
    try:
        return _Tree().of(found[0].removesuffix("/") + "/>")
    except expat.ExpatError:
        return Element(_local(found[1]))


def integer(element: Element, name: str, default: int | None = None) -> int:
    """An attribute that counts or numbers something."""
    written = element.get(name, default)
    value = text.number(written)
    if value is None or value < 0 or not value.is_integer():
        raise InvalidXmlError(f"the {name} of a {element.tag} in its XML is {written!r:.40}")
    return int(value)


def text_at(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _local(name: str) -> str:
    return name.rpartition(":")[2]


class _Tree:
    """Builds one document."""

    def __init__(self) -> None:
        self._builder, self._count, self._depth = TreeBuilder(), 0, 0

    def of(self, document: str) -> Element:
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartDoctypeDeclHandler = self._refuse_doctype
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._builder.data
        try:
            parser.Parse(document, True)
        except expat.ExpatError:
            # Text that was edited in place leaves the end of the old text after the root.
            if self._depth or not self._count:
                raise
        return self._builder.close()

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._count, self._depth = self._count + 1, self._depth + 1
        if self._count > _MOST_ELEMENTS or self._depth > _DEEPEST:
            raise InvalidXmlError("its XML has too many elements, or nests them too deeply")
        self._builder.start(_local(name), attributes)

    def _end(self, name: str) -> None:
        self._depth -= 1
        self._builder.end(_local(name))

    def _refuse_doctype(self, *_: object) -> None:
        raise InvalidXmlError("its XML has a DOCTYPE, which is not allowed")
