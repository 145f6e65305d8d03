"""Plant each kind of bug in whole training scripts, and see what `bnfold watch` reports.

    python benchmarks/watch_planted.py [NAME...]        needs torchvision, lightning, transformers and accelerate

An intact script must get no finding, and print what it prints under `python`. A bug must be reported on its line, and
nothing else may be.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each bug: the text to replace, its replacement, then the code and a piece of the line for each finding.
BUGS = {
    "benchmarks/watched/with_torchvision.py": [
        ("    model.eval()\n", "", ("BNF001", "losses = [")),
        ("    model.train()\n", "", ("BNF002", "loss = nn.functional")),
        ("    served.eval()\n", "", ("BNF003", "torch.export.export(")),
    ],
    "benchmarks/watched/with_lightning.py": [
        ("        module.eval()\n", "", ("BNF001", "module(self.images)")),
        ("        module.train()\n", "", ("BNF002", "self(images)")),
        ("    served.eval()\n", "", ("BNF001", "served(images)"), ("BNF003", "torch.jit.trace(")),
    ],
    "benchmarks/watched/with_transformers.py": [
        ("        model.eval()\n", "", ("BNF001", "print(state.epoch")),
        ("    model.train()\n", "", ("BNF002", "model(**batch)")),
        ("    model.eval()\n    exported", "    exported", ("BNF003", "torch.export.export(")),
    ],
    "samples/digits.py": [
        (
            "        schedule.step()\n    return model.eval()",
            "        schedule.step()\n    return model",
            ("BNF001", "test accuracy"),
        ),
        (
            "        schedule.step()\n",
            "        schedule.step()\n        print(model.eval()(images).argmax(1).eq(labels).sum())\n",
            ("BNF002", "cross_entropy("),
        ),
        (
            "    torch.onnx.export(\n        model,",
            "    torch.jit.trace(model.train(), test_images, check_trace=False)\n"
            "    torch.onnx.export(\n        model,",
            ("BNF003", "torch.jit.trace("),
        ),
    ],
}


def run(folder: Path, *command: str) -> tuple[int, str, str]:
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}
    done = subprocess.run(
        [sys.executable, *command],
        cwd=folder,
        env=os.environ | offline,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout, done.stderr


def watch(folder: Path, text: str) -> tuple[tuple[int, str, str], list[dict]]:
    (folder / "train.py").write_text(text, "utf-8")
    outcome = run(
        folder,
        "-m",
        "bnfold",
        "watch",
        "--output-format",
        "json",
        "--output-file",
        "found.json",
        "train.py",
    )
    return outcome, json.loads((folder / "found.json").read_text("utf-8"))["findings"]


def check(name: str, folder: Path) -> bool:
    text = (ROOT / name).read_text("utf-8")
    outcome, findings = watch(folder, text)
    plain = run(folder, "train.py")
    # Lightning names a temporary file at random.
    same = plain[:2] == outcome[:2] and steady_lines(plain[2]) == steady_lines(outcome[2])
    print(
        f"{name}\n  intact: status {outcome[0]}, {len(findings)} findings, output as under python: {same}",
        flush=True,
    )
    results = [same and not findings and outcome[0] == 0]
    for old, new, *expected in BUGS[name]:
        assert text.count(old) == 1, old
        planted = text.replace(old, new)
        (status, *_), findings = watch(folder, planted)
        found = [
            (finding["code"], planted.splitlines()[finding["line"] - 1]) for finding in findings
        ]
        is_right = len(found) == len(expected) and all(
            code == got and piece in line
            for (code, piece), (got, line) in zip(expected, found, strict=True)
        )
        results.append(is_right and status == 1)
        print(f"  {expected[-1][0]}: {'found' if results[-1] else 'WRONG'}", flush=True)
        for finding in findings:
            print(f"    line {finding['line']}: {finding['code']} {finding['message']}")
    return all(results)


def steady_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if ".lr_find_" not in line]


if __name__ == "__main__":
    verdicts = []
    for script in BUGS:
        if not sys.argv[1:] or any(word in script for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as scratch:
                verdicts.append(check(script, Path(scratch)))
    sys.exit(not all(verdicts))
