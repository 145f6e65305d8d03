"""Turn a cell in IPython's syntax into Python, keeping each line and column where it was.

The linter parses notebooks with `ast`, and its findings must point into the original cell. The cell
on the left becomes the one on the right:

    !pip install timm         pass
    files = !ls               files = ...
    %time y = net(x)          pass; y = net(x)

IPython's own transformer is of no use here: it hides timed code in a string, and the pre-commit
hook would have to install IPython.
"""

import ast
import re
import textwrap

_PYTHON_CELL_MAGICS = {"time", "timeit", "capture", "prun", "debug"}
_CELL_MAGIC = re.compile(r"\s*%%(\S+).*")
_PROMPT = re.compile(r"^ *(?:>>>|\.\.\.(?= |$)|In \[\d+\]:|\.{3,}:) ?", re.MULTILINE)
# Comments, strings, `= !command`, a trailing `?`, brackets and line ends.
_TOKEN = re.compile(
    r"""\#.*
      | '''(?:\\[\s\S]|[^\\])*?(?:'''|\\?\Z) | \"\"\"(?:\\[\s\S]|[^\\])*?(?:\"\"\"|\\?\Z)
      | '(?:\\[\s\S]|[^\\'\n])*'? | "(?:\\[\s\S]|[^\\"\n])*"?
      | (?P<assigned> =(?:[ \t]|\\\n)*(?=[!%]) )
      | (?P<help> \?[ \t]*$ )
      | \\\n | [][(){}\n]""",
    re.VERBOSE | re.MULTILINE,
)
_ESCAPED = re.compile(r"[ \t]*(?=[!%?,;/])")  # A line that starts with one of IPython's escapes.
# IPython accepts `pip install x` without the `%`. `run if a else b` and `time -= 1` are Python.
_MAGIC_WITHOUT_PERCENT = re.compile(
    r"[ \t]*(?=(?:pip3?|uv|conda|(?:micro)?mamba|cd|ls|ll|mkdir|rm|rmdir|mv|cp|cat|less|more|man"
    r"|(?:set_)?env|run|load|(?:re|un)?load_ext|autoreload|matplotlib|pylab|config|time|timeit"
    r"|prun|whos?|history|reset|store|tensorboard)"
    r"""[ \t]+(?!(?:if|in|is|and|or|not)\b)(?:[\w~"'$]|[./-]\S)(?<![/-]=))"""
)
_REST_OF_LINE = re.compile(r"(?:\\\n|.)*")
# A magic that times the code after it, with its options.
_TIMING = re.compile(
    r"%?(time|timeit|prun)[ \t]+(?:-[qoc]*[nrpslTDv][ \t]*[\w.]+[ \t]+|--?[a-z][\w-]*[ \t]+)*"
)


def as_python(text: str) -> list[str]:
    """The cell's lines as plain Python. Empty for a cell in another language, as under `%%bash`."""
    text = re.sub(r"\r\n?", "\n", text)
    if _parses(text):
        return text.split("\n")
    if re.match(r"\s*(?:>>>|In \[\d+\]:)", text):
        text = _PROMPT.sub("", text)  # The cell was pasted from a terminal session.
    start = 0
    while magic := _CELL_MAGIC.match(text, start):
        if magic[1] not in _PYTHON_CELL_MAGICS:
            return []
        start = magic.end()
    text = "\n" * text.count("\n", 0, start) + text[start:]  # Blank the `%%time` lines.
    # IPython takes off the indent that all lines share or, in older versions, that of the first.
    python = _without_magics(textwrap.dedent(text))
    first_indent = re.match(r"(?:[ \t]*\n)*([ \t]+)", text)
    if first_indent and not _parses(python):
        python = _without_magics(re.sub(f"(?m)^{first_indent[1]}", "", text))
    return python.split("\n")


def _without_magics(text: str) -> str:
    statements = []
    start = 0
    while start < len(text):
        python, start = _statement(text, start)
        statements.append(python)
    return "".join(statements)


def _statement(text: str, start: int) -> tuple[str, int]:
    """The logical line at `start` as Python, and its end. No magic is in brackets or strings."""
    escape = _ESCAPED.match(text, start) or _MAGIC_WITHOUT_PERCENT.match(text, start)
    if escape:
        return _replace_magic(text, start, escape.end(), is_assigned=False)
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if token[0] in "([{":
            depth += 1
        elif token[0] in ")]}":
            depth -= 1
        elif depth > 0:
            continue
        elif token["assigned"]:
            return _replace_magic(text, start, token.end(), is_assigned=True)
        elif token["help"]:  # `net.forward?`
            line = text[start : token.end()]
            indent = line.removesuffix(line.lstrip())
            return indent + "pass" + "\n" * line.count("\n"), token.end()
        elif token[0] == "\n":
            return text[start : token.end()], token.end()
    return text[start:], len(text)


def _replace_magic(text: str, start: int, at: int, is_assigned: bool) -> tuple[str, int]:
    """Replace the magic or shell command at `at` with a placeholder. Code that it times stays."""
    rest = _REST_OF_LINE.match(text, at)
    assert rest
    magic = rest[0]
    placeholder = "..." if is_assigned else "pass"
    timing = _TIMING.match(magic)
    if timing:
        width = timing.end()
        code = magic[width:]
        keyword = re.match(r"(?:for|with|while|if)\b", code)
        if is_assigned and timing[1] == "time":  # Only `%time` returns the code's value.
            python = " " * width + code
        elif keyword:  # No `for` can follow `pass;`, so the keyword takes the magic's place.
            python = keyword[0] + " " * width + code[keyword.end() :]
        else:
            python = f"{placeholder};".ljust(width) + code
        if _parses(f"_ = {python}" if is_assigned else python):
            return text[start:at] + python, rest.end()
    return text[start:at] + placeholder + "\n" * magic.count("\n"), rest.end()


def _parses(text: str) -> bool:
    try:
        ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
