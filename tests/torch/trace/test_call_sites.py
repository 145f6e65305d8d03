"""The bytecode behind these calls differs in each Python version."""

import pytest

from bnfold.torch.trace.call_sites import current_site

LIMIT = 3


class Module:
    size = 2


MODULE = Module()
AS_PYTORCH = {"__name__": "torch._spy", "current_site": current_site, "modules": {id(MODULE)}}


class Spy:
    """Stands in for a tensor. Its methods run under PyTorch's name, so that their caller counts as the model."""

    narrow = __getitem__ = eval(
        "lambda *_, **__: current_site('narrow', True, modules).loose", AS_PYTORCH
    )


# The positions and keywords that may change. None: any of them.
CALLS = [
    (lambda x, m, n: x.narrow(1, 0, 2), set()),
    (lambda x, m, n: x.narrow(1, n, 2), {2}),
    (lambda x, m, n: x.narrow(n, n, -m.size * LIMIT), {1, 2}),
    (lambda x, m, n: x.narrow(1, start=m.size, length=n + 1), {"length"}),
    (lambda x, m, n: x.narrow([0, n], (m.size, 1)), {1}),
    (lambda x, m, n: x.narrow(1, abs(n), 2), {2}),
    (lambda x, m, n: x.narrow(1, n.real), {2}),
    (lambda x, m, n: x[:, : m.size], set()),
    (lambda x, m, n: x[:, 1:3], set()),
    (lambda x, m, n: x[:, n:], {1}),
    (lambda x, m, n: x[n:], {1}),
    (lambda x, m, n: x[n], None),
    (lambda x, m, n: x.narrow(*[1, n]), None),
]
BRANCHING = [
    lambda x, m, n: x.narrow(1, 0 if n else 1),
    lambda x, m, n: x.narrow(1, n or 1),
    lambda x, m, n: x.narrow(1, 0 if n else 1, 2),
    lambda x, m, n: x.narrow(1, 0 if not n else 1, length=2),
]


@pytest.mark.parametrize(("call", "loose"), CALLS)
def test_finds_the_arguments_that_may_change(call, loose):
    for _ in range(20):  # the interpreter specialises code that has run a few times
        assert call(Spy(), MODULE, 1) == loose


def test_a_choice_between_literals_may_change():
    for call in BRANCHING:
        for n in 0, 1:
            loose = call(Spy(), MODULE, n)
            assert loose is None or 2 in loose
