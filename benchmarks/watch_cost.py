"""What `bnfold watch` adds to a ResNet-18 training step.

    OMP_NUM_THREADS=1 python benchmarks/watch_cost.py        needs torchvision

Three processes train the same network: one under `bnfold watch` and two under `python`. They take turns, a step each,
and time it in CPU seconds. The figure is the median ratio of steps that ran side by side. The second plain process
shows the noise.
"""

import argparse
import statistics
import subprocess
import sys
import time

SIZES = ((16, 224, 15), (32, 32, 60), (2, 32, 200))  # batch, image side, rounds
STARTS = ([sys.executable], [sys.executable], [sys.executable, "-m", "bnfold", "watch"])


def serve(batch: int, side: int) -> None:
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.resnet18()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    for _ in sys.stdin:
        start = time.process_time()
        model.train()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        print(time.process_time() - start, loss.item(), flush=True)


def step(process: subprocess.Popen) -> tuple[float, str]:
    print(file=process.stdin, flush=True)
    seconds, loss = process.stdout.readline().split()
    return float(seconds), loss


def compare(batch: int, side: int, rounds: int) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*start, __file__, "--serve", str(batch), str(side)], **pipes) for start in STARTS]
    times = []
    for number in range(rounds + 3):
        steps = {index % 3: step(processes[index % 3]) for index in range(number, number + 3)}
        assert len({loss for _, loss in steps.values()}) == 1, "the losses differ"
        times.append([steps[index][0] for index in range(3)])
    for process in processes:
        process.communicate()
        assert process.returncode == 0
    plain = statistics.median(row[0] for row in times[3:])
    noise, cost = (statistics.median(row[index] / row[0] for row in times[3:]) - 1 for index in (1, 2))
    print(
        f"{batch:2} × {side:3}²   step {plain * 1000:6.0f} ms   watched {cost:+.1%}   plain again {noise:+.1%}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--serve", nargs=2, type=int, help=argparse.SUPPRESS)
    if size := parser.parse_args().serve:
        serve(*size)
    else:
        for size in SIZES:
            compare(*size)
