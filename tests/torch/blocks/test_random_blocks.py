"""Random blocks with branches, optional arguments and further methods keep the block rule.

Each model is folded on one call. Then every method of every block is called in other ways, in
float64 and with bnfold's own verification off. For a long run with a tally:

    BNFOLD_RANDOM_BLOCKS=5000 pytest -s tests/torch/blocks/test_random_blocks.py
"""

import os
import random
from collections import Counter

import torch
from torch import nn
from torch.nn import functional as F

import bnfold
from tests.torch.fold_support import FrozenNorm, NormAct, RepBlock, bn, conv, randomised

# Each step keeps the shape (N, 4, H, H) of `y`.
# {c} is a layer, {b} a norm, and {k} and {r} are blocks.
TOGETHER = [
    "y = self.{b}(self.{c}(y))",
    "y = self.{b}(self.{c}(y)).relu()",
    "y = y + self.{b}(self.{c}(y))",
    "y = self.{b}(self.{c}(y).transpose(2, 3))",
    "y = self.{c}(self.{b}(y.tanh()))",
    "y = self.{k}(y)",
    "y = self.{r}(y)",
    "y = self.{k}(y, skip, flag)",
]
APART = ["y = self.{c}(y)", "y = self.{b}(y)"]
OTHERS = [
    "y = y.tanh()",
    "y = y.relu_()",
    "y = y * 0.5",
    "y = y * (n + 1)",
    "y = y + x",
    "y = y.roll(n, 1)",
    "y = torch.cat([y, y], 1)[:, n : n + 4]",
    "y = F.avg_pool2d(y, 3, 1, 1, count_include_pad=False)",
    "y = y if skip is None else y + skip",
    "y = self.norms[n % 2](y)",
    "y = F.conv2d(y, self.first_layer.weight, padding='same')",
    "z = y",
    "y = y + z",
    "self.last = y",
]
HEADERS = [
    "if flag:",
    "if not flag and n > 0:",
    "if skip is not None:",
    "if x.shape[0] > 1:",
    "if int(x.shape[-1]) % 2:",
    "if x.mean() > 1:",
    "if self.setting:",
    "for _ in range(n):",
    "for _ in range(len(x)):",
]
LAYERS = [conv, lambda: conv(1), lambda: conv(1, bias=False), lambda: conv(groups=4, bias=False)]
NORMS = [bn, bn, lambda: bn(affine=False), FrozenNorm, NormAct]
SIGNATURE = "(self, x, skip=None, flag=False, n=1):"


class Writer:
    """Writes the source of one block's methods, and makes the parts that they name."""

    def __init__(self, rng, depth):
        self.rng = rng
        self.depth = depth
        self.parts = {"first_layer": conv(), "norms": nn.ModuleList([bn(), bn()])}

    def name(self, kind, make):
        known = [name for name in self.parts if name.startswith(kind)]
        if known and self.rng.random() < 0.08:
            return self.rng.choice(known)
        self.parts[name := f"{kind}{len(self.parts)}"] = make()
        return name

    def statement(self):
        line = self.rng.choice(self.rng.choices([TOGETHER, APART, OTHERS], [6, 1, 3])[0])
        if not self.depth:
            line = line.replace("{k}(y, skip, flag)", "{r}(y)").replace("{k}", "{r}")
        makers = {"c": self.rng.choice(LAYERS), "b": self.rng.choice(NORMS), "r": RepBlock}
        makers["k"] = lambda: make_block(self.rng, self.depth - 1)
        used = {
            kind: self.name(kind, make) for kind, make in makers.items() if f"{{{kind}}}" in line
        }
        return line.format(**used)

    def statements(self, count, may_branch=True):
        lines = []
        for _ in range(count):
            draw = self.rng.random() if may_branch else 1
            if draw < 0.25:
                header = self.rng.choice(HEADERS)
                body = self.statements(self.rng.randint(1, 2), may_branch=False)
                if header.startswith("if") and self.rng.random() < 0.2:
                    body.append("return y")
                lines += [header, *(f"    {line}" for line in body)]
            elif draw < 0.4:  # something optional between a layer and its norm
                layer, norm = self.name("c", conv), self.name("b", bn)
                between = self.rng.choice([*OTHERS, "return y"])
                header = self.rng.choice(HEADERS)
                lines += [f"y = self.{layer}(y)", header, f"    {between}", f"y = self.{norm}(y)"]
            else:
                lines.append(self.statement())
        return lines

    def other_method(self):
        names = [name for name in self.parts if name != "norms"]
        steps = self.rng.sample(names, min(len(names), self.rng.randint(1, 2)))
        inner = [name for name in names if name.startswith("k")]
        if inner and self.rng.random() < 0.3:
            child = self.rng.choice(inner)
            grandchildren = [name for name, _ in self.parts[child].named_children()]
            grandchildren.remove("norms")
            steps = [f"{child}.{self.rng.choice(grandchildren)}"]
        return [f"y = self.{name}(y)" for name in steps]


def make_block(rng, depth):
    writer = Writer(rng, depth)
    bodies = {"forward": writer.statements(rng.randint(2, 5))}
    if rng.random() < 0.4:
        bodies["embed"] = writer.other_method() if rng.random() < 0.6 else writer.statements(2)
    source = "class Block(nn.Module):\n"
    for name, body in bodies.items():
        lines = ["y = z = x.clone()", *body, "return y"]
        source += f"    def {name}{SIGNATURE}\n" + "".join(f"        {line}\n" for line in lines)
    namespace = {"nn": nn, "torch": torch, "F": F}
    exec(source, namespace)
    block = namespace["Block"]()
    block.source = source
    block.setting = rng.random() < 0.5
    for name, part in writer.parts.items():
        block.add_module(name, part)
    return block


def arguments(rng):
    side = rng.choice([3, 4])
    x = torch.randn(rng.choice([1, 2]), 4, side, side).double() + rng.choice([0, 0, 3])
    skip = rng.choice([None, torch.randn_like(x)])
    return x, skip, rng.random() < 0.5, rng.randrange(4)


@torch.no_grad()
def check(seed, tally):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = randomised(make_block(rng, depth=2), negative=rng.random() < 0.5).double()
    result = bnfold.fold(model, arguments(rng)[: rng.choice([1, 4])], verify=False)
    ran = [kept for kept in result.report.kept if kept.reason != "not-run"]
    tally.update(kept.reason for kept in ran)
    tally.update(kept=len(ran), folded=len(result.report.folded), merged=len(result.report.merged))

    for path, block in model.named_modules():
        names = [name for name in ("forward", "embed") if hasattr(block, name)]
        for name in names if hasattr(block, "source") else ():
            for _ in range(8):
                given = arguments(rng)
                expected = getattr(block, name)(*given)
                try:
                    twin = result.model.get_submodule(path)
                    actual = getattr(twin, name)(*given)
                except bnfold.InputError:
                    tally["refused"] += 1
                    continue
                tally["calls"] += 1
                pairs = [(expected, actual)]
                if hasattr(block, "last"):
                    pairs.append((block.last, twin.last))
                for wanted, got in pairs:
                    gap = (wanted - got).abs().max()
                    assert gap <= 1e-8 * (1 + wanted.abs().max()), f"{path}.{name}\n{block.source}"


def test_every_method_of_every_block_is_right_or_raises():
    count = int(os.environ.get("BNFOLD_RANDOM_BLOCKS", "60"))
    first = int(os.environ.get("BNFOLD_FIRST_SEED", "0"))
    tally = Counter()
    failures = {}
    for seed in range(first, first + count):
        try:
            check(seed, tally)
        except Exception as error:
            failures[seed] = f"{type(error).__name__}: {error}"
    print(f"\n{count} models, {len(failures)} wrong or failed: {dict(tally)}")
    assert not failures, "\n".join(f"seed {seed}: {text}" for seed, text in failures.items())
    assert tally["folded"] > tally["kept"] / 2 and tally["merged"]
    assert tally["refused"] < tally["calls"] / 20
