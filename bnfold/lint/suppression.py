"""`# bnfold: ignore` and `# bnfold: ignore[CODE, ...]` comments."""

from __future__ import annotations

import io
import re
import tokenize
from contextlib import suppress
from functools import lru_cache

from bnfold.lint.source import Site, Source


def is_suppressed(site: Site, code: str) -> bool:
    """Whether a comment on any line of the expression at `site` switches the rule off."""
    first, last = site.node.lineno, site.node.end_lineno or site.node.lineno
    comments = _comments(site.source)
    return any(
        codes is None or code in codes
        for line in range(first, last + 1)
        for codes in comments.get(line, ())
    )


@lru_cache(maxsize=8)
def _comments(source: Source) -> dict[int, list[set[str] | None]]:
    found: dict[int, list[set[str] | None]] = {}
    if "bnfold" not in source.text:
        return found
    # The parser accepted this text, but `tokenize` is stricter about stray backslashes and indentation.
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(source.text).readline):
            if token.type != tokenize.COMMENT:
                continue
            for match in re.finditer(
                r"#\s*bnfold:\s*ignore(?![\w-])\s*(?:\[([^\]]*))?", token.string
            ):
                codes = None if match[1] is None else set(re.findall(r"\w+", match[1].upper()))
                found.setdefault(token.start[0], []).append(codes)
    return found
