"""Comments that switch a rule off on one line.

The forms are `# noqa: BNF001`, `# bnfold: ignore[BNF001]`, and `# bnfold: ignore` for every rule.
A bare `# noqa` does not count, since it was most likely written for another linter.
A `Source` is a file's text, and a `Site` is one expression or statement in it.
"""

from __future__ import annotations

import io
import re
import tokenize
from contextlib import suppress
from functools import lru_cache

from bnfold.lint.findings import RULES
from bnfold.lint.source import Site, Source

_IGNORE = r"#\s*bnfold:\s*ignore(?![\w-])\s*(?:\[([^\]]*))?"
_NOQA = r"(?i)#\s*noqa\s*:((?:[\s,]*[a-z]+\d+)+)"


def is_suppressed(site: Site, code: str) -> bool:
    """Whether a comment on any line of the expression at `site` switches the rule off."""
    by_line = _suppressed_codes(site.source)
    last = site.node.end_lineno or site.node.lineno
    return any(code in by_line.get(line, ()) for line in range(site.node.lineno, last + 1))


@lru_cache(maxsize=8)
def _suppressed_codes(source: Source) -> dict[int, set[str]]:
    by_line: dict[int, set[str]] = {}
    if "bnf" not in source.text.lower():
        return by_line  # Every form has these letters, and tokenizing is slow.
    # The parser accepted this text, but `tokenize` is stricter about backslashes and indentation.
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(source.text).readline):
            if token.type == tokenize.COMMENT:
                by_line[token.start[0]] = _codes_in(token.string)
    return by_line


def _codes_in(comment: str) -> set[str]:
    codes: set[str] = set()
    for match in (*re.finditer(_IGNORE, comment), *re.finditer(_NOQA, comment)):
        if match[1] is None:  # `# bnfold: ignore` without a list.
            return set(RULES)
        codes.update(re.findall(r"\w+", match[1].upper()))
    return codes
