"""How a text looks inside the quotes of Python, JSON and the shells. To add a way, add it to `QUOTINGS`."""

from __future__ import annotations

import json
import re

_ANSI_C = dict(zip("\a\b\x1b\f\n\r\t\v\\'", "abEfnrtv\\'"))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _ansi_c(text: str, pattern: str) -> str:
    """Bash's `$'...'`, which it uses for a text with a character that its locale cannot print."""

    def escaped(match: re.Match[str]) -> str:
        octal = "".join(f"\\{byte:03o}" for byte in _bytes(match[0]))
        return f"\\{_ANSI_C[match[0]]}" if match[0] in _ANSI_C else octal

    return re.sub(pattern, escaped, text)


def _dash(text: str) -> str:
    """Dash and BusyBox put a whole run of single quotes in double ones, and open no empty quotes after the last."""
    quoted = re.sub("'+", "'\"\\g<0>\"'", text)
    return quoted[:-1] if text.endswith("'") else quoted


QUOTINGS = (
    # Python escapes single quotes only if the whole string has double ones too, and the secret may be a part of it.
    lambda text: repr(text)[1:-1],
    lambda text: repr(f'{text}"')[1:-2],
    lambda text: ascii(text)[1:-1],
    lambda text: repr(_bytes(text))[2:-1],
    lambda text: repr(_bytes(f'{text}"'))[2:-2],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: text.replace("'", "'\\''"),  # bash's `set` and `set -x`
    lambda text: text.replace("'", "'\"'\"'"),  # shlex
    _dash,
    lambda text: re.sub(r'[$`"\\]', r"\\\g<0>", text),  # bash's `export -p` and `declare -p`
    lambda text: re.sub(r"""[ !"$&'()*,;<>?[\\\]^`{|}]|^[#~]|(?<=[:=])~""", r"\\\g<0>", text),  # `printf %q`
    lambda text: _ansi_c(text, r"[\x00-\x1f\x7f\\']"),
    lambda text: _ansi_c(text, r"[^ -~]|[\\']"),
)


def spellings(text: str) -> set[str]:
    """Return the text as it is, quoted once, and quoted twice, as in the `repr` of a JSON document."""
    once = {text, *(quote(text) for quote in QUOTINGS)}
    return once | {quote(spelling) for spelling in once - {text} for quote in QUOTINGS}
