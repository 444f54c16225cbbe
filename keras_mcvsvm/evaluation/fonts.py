"""Selects fonts for class names in any script, so that plots have no missing glyphs."""

import contextlib
import functools
from collections.abc import Iterable

from matplotlib import font_manager

from keras_mcvsvm.formatting import escape_text

_DEFAULT_FAMILY = "DejaVu Sans"  # Matplotlib ships it.


def find_font_families(names: Iterable[str]) -> list[str]:
    """Returns installed fonts that cover every character of `names` that can be covered."""
    families = (_find_family(char) for char in sorted(set(escape_text("".join(names)))))
    return list(dict.fromkeys([_DEFAULT_FAMILY, *filter(None, families)]))


def escape_missing_glyphs(name: str) -> str:
    """Escapes each character for which no installed font has a glyph."""
    return "".join(c if _find_family(c) else ascii(c)[1:-1] for c in escape_text(name))


@functools.cache
def _find_family(char: str) -> str | None:
    fonts = font_manager.fontManager.ttflist
    regular = [font for font in fonts if font.style == "normal" and font.weight in (400, "normal")]
    for font in sorted(regular, key=lambda font: (font.name != _DEFAULT_FAMILY, font.name)):
        # The Last Resort font has a placeholder for every character.
        if "lastresort" in font.name.replace(" ", "").lower():
            continue
        with contextlib.suppress(RuntimeError, OSError):  # FreeType cannot open some fonts.
            if font_manager.get_font(font.fname).get_char_index(ord(char)):
                return font.name
    return None
