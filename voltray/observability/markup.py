"""Builds HTML and SVG as a tree, so that text can never turn into markup."""

from __future__ import annotations

from xml.etree.ElementTree import Element, tostring

from voltray.observability.words import one_line


def tag(name: str, *children: Element | str | None, **attributes: object) -> Element:
    """`name` may carry classes, as in "div.card wide". In attributes' names, an underscore is a hyphen."""
    name, _, classes = name.partition(".")
    element = Element(name, {"class": classes} if classes else {})
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), f"{value:.1f}" if isinstance(value, float) else one_line(str(value)))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + one_line(child)
        elif child:
            element.text = (element.text or "") + one_line(child)
    return element


def as_html(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")
