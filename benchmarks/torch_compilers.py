"""CPU speed-up of PyTorch's own optimisers, each alone and after bnfold.

    python benchmarks/torch_compilers.py [--only TOOL] [--seconds S] [NAME ...]

Prints Markdown, and exits 1 if an output differs. Inductor needs a C++ compiler, and a minute or
two for each network.
"""

import argparse
import copy
import sys
import warnings
from functools import partial

import torch
import torch._inductor.config
import zoo
from torch import nn
from torch_speed import interleaved, speedup
from torch_sweep import LIMIT, error, print_header, print_row

import bnfold


def jit(model: nn.Module, x: torch.Tensor) -> nn.Module:
    return torch.jit.optimize_for_inference(torch.jit.trace(model, (x,), check_trace=False))


def inductor(model: nn.Module, _x: torch.Tensor) -> nn.Module:
    return torch.compile(model, fullgraph=True, dynamic=False)


TOOLS = {"jit": jit, "inductor": inductor}


def row(name: str, tools: list[str], seconds: float) -> tuple[list[str], float]:
    torch.compiler.reset()
    model, x = zoo.build(name)
    folded = bnfold.fold(model, (x,), verify=False).model
    versions = {"source": model, "bnfold": folded}
    for tool in tools:
        versions[tool] = TOOLS[tool](copy.deepcopy(model), x)
        versions[f"bnfold, {tool}"] = TOOLS[tool](copy.deepcopy(folded), x)
    unseen = torch.randn_like(x)
    expected = [model(unseen)]
    worst = max(error(expected, [version(unseen)]) for version in versions.values())
    times = interleaved({key: partial(version, x) for key, version in versions.items()}, seconds)
    cells = [name, f"{speedup(times['source'], times['bnfold']):.2f}"]
    for tool in tools:
        alone, both = times[tool], times[f"bnfold, {tool}"]
        cells.append(f"{speedup(times['source'], alone):.2f}")
        cells.append(f"{speedup(times['source'], both):.2f} ({speedup(alone, both):.2f})")
    return cells, worst


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=zoo.NETWORKS, metavar="NAME")
    parser.add_argument("--only", choices=TOOLS, help="leave the other optimiser out")
    parser.add_argument("--seconds", type=float, default=15, help="timing budget for each network")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch._inductor.config.freezing = True
    tools = [options.only] if options.only else list(TOOLS)
    print("Speed-up over the unfolded model in eager mode. In brackets, over the tool alone.\n")
    titles = [title for tool in tools for title in (tool, f"bnfold, then {tool}")]
    print_header("Network", "bnfold", *titles)
    errors = []
    for name in options.names:
        cells, worst = row(name, tools, options.seconds)
        errors.append(worst)
        print_row(*cells)
    print(f"\nThe worst error is {max(errors):.0e}.")
    return int(not all(worst <= LIMIT for worst in errors))


if __name__ == "__main__":
    sys.exit(main())
