"""Turn a cell in IPython's syntax into Python, keeping each line and column where it was."""

from __future__ import annotations

import ast
import re
import textwrap

_PYTHON_CELL_MAGICS = {"time", "timeit", "capture", "prun", "debug"}
_CELL_MAGIC = re.compile(r"\s*%%(\S+).*")
_PROMPT = re.compile(r"^ *(?:>>>|\.\.\.(?= |$)|In \[\d+\]:|\.{3,}:) ?", re.MULTILINE)
_TOKEN = re.compile(
    r"""\#.*
      | '''(?:\\[\s\S]|[^\\])*?(?:'''|\\?\Z) | \"\"\"(?:\\[\s\S]|[^\\])*?(?:\"\"\"|\\?\Z)
      | '(?:\\[\s\S]|[^\\'\n])*'? | "(?:\\[\s\S]|[^\\"\n])*"?
      | (?P<assigned> =(?:[ \t]|\\\n)*(?=[!%]) )
      | (?P<help> \?[ \t]*$ )
      | \\\n | [][(){}\n]""",
    re.VERBOSE | re.MULTILINE,
)
_ESCAPED = re.compile(r"[ \t]*(?=[!%?,;/])")
_MAGIC_WITHOUT_PERCENT = re.compile(
    r"[ \t]*(?=(?:pip3?|uv|conda|(?:micro)?mamba|cd|ls|ll|mkdir|rm|rmdir|mv|cp|cat|less|more|man|(?:set_)?env|run|load"
    r"|(?:re|un)?load_ext|autoreload|matplotlib|pylab|config|time|timeit|prun|whos?|history|reset|store|tensorboard)"
    r"""[ \t]+(?!(?:if|in|is|and|or|not)\b)(?:[\w~"'$]|[./-]\S)(?<![/-]=))"""
)
_REST_OF_LINE = re.compile(r"(?:\\\n|.)*")
_TIMING = re.compile(
    r"%?(time|timeit|prun)[ \t]+(?:-[qoc]*[nrpslTDv][ \t]*[\w.]+[ \t]+|--?[a-z][\w-]*[ \t]+)*"
)


def as_python(text: str) -> list[str]:
    """The cell's lines as plain Python. Empty for a cell in another language."""
    text = re.sub(r"\r\n?", "\n", text)
    if _parses(text):
        return text.split("\n")
    if re.match(r"\s*(?:>>>|In \[\d+\]:)", text):
        text = _PROMPT.sub("", text)
    start = 0
    while magic := _CELL_MAGIC.match(text, start):
        if magic[1] not in _PYTHON_CELL_MAGICS:
            return []
        start = magic.end()
    text = "\n" * text.count("\n", 0, start) + text[start:]
    # IPython takes off the indent that all lines share or, in its older versions, that of the first.
    python = _without_magics(textwrap.dedent(text))
    if not _parses(python) and (indent := re.match(r"(?:[ \t]*\n)*([ \t]+)", text)):
        python = _without_magics(re.sub(f"(?m)^{indent[1]}", "", text))
    return python.split("\n")


def _without_magics(text: str) -> str:
    parts, start = [], 0
    while start < len(text):
        python, start = _statement(text, start)
        parts.append(python)
    return "".join(parts)


def _statement(text: str, start: int) -> tuple[str, int]:
    """One logical line, and where it ends. Nothing inside brackets or strings is a magic."""
    if escape := _ESCAPED.match(text, start) or _MAGIC_WITHOUT_PERCENT.match(text, start):
        return _magic(text, start, escape.end(), "pass")
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if token[0] in "([{":
            depth += 1
        elif token[0] in ")]}":
            depth -= 1
        elif depth > 0:
            continue
        elif token["assigned"]:
            return _magic(text, start, token.end(), "...")
        elif token["help"]:
            line = text[start : token.end()]
            return line[: len(line) - len(line.lstrip())] + "pass" + "\n" * line.count(
                "\n"
            ), token.end()
        elif token[0] == "\n":
            return text[start : token.end()], token.end()
    return text[start:], len(text)


def _magic(text: str, start: int, at: int, stand_in: str) -> tuple[str, int]:
    """The magic or shell command at `at` becomes `stand_in`. Code that it times stays."""
    rest = _REST_OF_LINE.match(text, at)
    assert rest
    before, magic = text[start:at], rest[0]
    if timing := _TIMING.match(magic):
        width, code = timing.end(), magic[timing.end() :]
        if stand_in == "..." and timing[1] == "time":  # the only one that returns the code's value
            python = " " * width + code
        elif keyword := re.match(
            r"(?:for|with|while|if)\b", code
        ):  # these cannot follow a semicolon
            python = keyword[0] + " " * width + code[keyword.end() :]
        else:
            python = f"{stand_in};".ljust(width) + code
        if _parses(f"_ = {python}" if stand_in == "..." else python):
            return before + python, rest.end()
    return before + stand_in + "\n" * magic.count("\n"), rest.end()


def _parses(text: str) -> bool:
    try:
        ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
