"""Plant mode mistakes in small training programs, and count those that `bnfold watch` reports.

    python benchmarks/watch_planted.py [WORD...]      only the programs whose names hold a word

It needs the libraries that benchmarks/watched/libraries.txt imports. The programs are there and in
loops.txt. Each line that ends in a code, such as `model.eval()  # BNF001`, gives one bug: the line
is deleted, or replaced by what follows the code. The bug is caught if that code is reported.

A false alarm is a finding in an intact program, or one of another code beside a bug. An intact
program must also print what it prints under `python`. Each program runs in a forked process, so
the libraries are imported only once.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

LISTINGS = Path(__file__).with_name("watched")
MARK = re.compile(r"^( *)\S.*  # (BNF\d+) ?(.*)$")
DRIVER = """
import contextlib, multiprocessing, os, pathlib, runpy, sys
import torch._dynamo

def run(path):
    os.chdir(path.parent)
    with open(sys.argv[1], "w") as output, contextlib.redirect_stdout(output):
        runpy.run_path(str(path), run_name="__main__")

for path in sorted(pathlib.Path.cwd().glob(sys.argv[2])):
    for line in path.read_text().splitlines():
        if line.startswith(("import ", "from ")) and "kit" not in line:
            exec(line, {})
    process = multiprocessing.get_context("fork").Process(target=run, args=(path,))
    process.start()
    process.join()
"""


def read_programs(name):
    text = (LISTINGS / name).read_text("utf-8")
    _, *parts = re.split(r"^== (.*)\n", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def variants(text):
    """Yields a name, the expected code and the source: intact first, and then with each bug."""
    lines = ["from kit import *", *text.splitlines()]
    yield "intact", None, lines
    for index, line in enumerate(lines):
        mark = MARK.match(line)
        if mark:
            indent, code, replacement = mark.groups()
            planted = lines.copy()
            planted[index] = indent + (replacement or "pass")
            yield f"line {index + 1}", code, planted


def run(folder, *arguments):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    tracebacks = re.findall(r"Traceback.*\n(?: .*\n)+.*", done.stderr)
    if tracebacks or done.returncode not in (0, 1):
        sys.exit("\n".join(tracebacks) or done.stderr)


def measure(folder, words):
    programs = read_programs("loops.txt") | read_programs("libraries.txt")
    (folder / "kit.py").write_text(programs.pop("kit"), "utf-8")
    (folder / "driver.py").write_text(DRIVER, "utf-8")
    expected = {}
    for name, text in programs.items():
        if not words or any(word in name for word in words):
            for variant, code, lines in variants(text):
                (folder / name / variant).mkdir(parents=True)
                (folder / name / variant / "main.py").write_text("\n".join(lines), "utf-8")
                expected[f"{name}/{variant}"] = code

    run(folder, "driver.py", "plain.txt", "*/intact/main.py")
    # With the kit and the driver excluded, each finding is reported in the program that led to it.
    settings = "[tool.bnfold.lint]\nexclude = ['kit.py', 'driver.py']"
    (folder / "pyproject.toml").write_text(settings, "utf-8")
    watch = ["-m", "bnfold", "watch", "--output-format=json", "--output-file=report.json"]
    run(folder, *watch, "driver.py", "watched.txt", "*/*/main.py")
    found = defaultdict(list)
    for finding in json.loads((folder / "report.json").read_text("utf-8"))["findings"]:
        found[Path(finding["path"]).parent.as_posix()].append(finding)
    return expected, found


def main():
    caught = false_alarms = changed = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        expected, found = measure(folder, sys.argv[1:])
        for variant, code in expected.items():
            codes = [finding["code"] for finding in found[variant]]
            caught += code in codes
            false_alarms += sum(other != code for other in codes)
            if code is None:
                plain = (folder / variant / "plain.txt").read_text()
                if plain != (folder / variant / "watched.txt").read_text():
                    changed += 1
                    print(f"CHANGED {variant}")
            elif code not in codes:
                print(f"MISSED {variant}: {code}")
            for finding in found.pop(variant):
                verdict = "caught" if finding["code"] == code else "FALSE ALARM"
                print(f"{verdict} {variant}: {finding['line']}: {finding['message']}")
    assert not found, f"findings outside the programs: {found}"
    bugs = sum(code is not None for code in expected.values())
    print(f"\n{len(expected) - bugs} programs, of which watching changed {changed}")
    print(f"caught {caught} of {bugs} bugs; false alarms: {false_alarms}")
    return changed or caught < 0.85 * bugs or false_alarms > 1


if __name__ == "__main__":
    sys.exit(main())
