"""Fold one small model of each timm and torchvision family with BatchNorm, and check the result.

    python benchmarks/torch_sweep.py [NAME ...]

The check does not rely on bnfold's own verification. Prints a Markdown table, and exits 1 if any
model is wrong or crashes.
"""

import copy
import re
import sys
import warnings
from collections import Counter

import timm
import torch
import torchvision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bnfold

TORCHVISION = """
densenet121 efficientnet_b0 efficientnet_v2_s googlenet mnasnet0_5 mobilenet_v2 mobilenet_v3_small
regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5 deeplabv3_mobilenet_v3_large
fcn_resnet50 lraspp_mobilenet_v3_large r2plus1d_18
""".split()  # noqa: SIM905
TIMM = """
botnet26t_256 coatnet_nano_rw_224 convmixer_1024_20_ks9_p14 cs3darknet_s cspresnet50 dla46_c dpn48b
eca_halonext26ts ecaresnet26t efficientformer_l1 efficientformerv2_s0 efficientvit_b0
efficientvit_m0 ese_vovnet19b_slim_dw fasternet_t0 fastvit_t8 fbnetv3_b gernet_s ghostnet_050
ghostnetv2_100 hardcorenas_a hgnetv2_b0 hrnet_w18_small inception_next_atto inception_v3
inception_v4 lambda_resnet26t lcnet_035 legacy_seresnet18 legacy_xception levit_128s
maxvit_pico_rw_256 mixnet_s mobilenetv4_conv_small_050 mobileone_s0 mobilevit_xxs mobilevitv2_050
nextvit_small regnetv_040 regnetz_005 repghostnet_050 repvgg_a0 repvit_m0_9 res2net50_48w_2s
resnest14d resnetblur18 resnetv2_18 rexnet_100 selecsls42 shvit_s1 skresnet18 spnasnet_100
starnet_s050 swiftformer_xs tf_efficientnet_lite0 tiny_vit_5m_224 tresnet_m vgg11_bn visformer_tiny
xception41p xcit_nano_12_p16_224
""".split()  # noqa: SIM905
NAMES = [f"torchvision/{name}" for name in TORCHVISION] + [f"timm/{name}" for name in TIMM]
LIMIT = 2e-4  # the largest `error` of a model that counts as right


def _create(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    library, _, architecture = name.partition("/")
    shape: tuple[int, ...] = (3, 128, 128)
    if library == "timm":
        model = timm.create_model(architecture)
        if model.default_cfg.get("fixed_input_size") or re.search("former|vit|halo|lambda", name):
            shape = model.default_cfg["input_size"]
        return model, shape
    settings = {}
    if architecture in torchvision.models.list_models(torchvision.models.segmentation):
        settings["weights_backbone"] = None  # the default is a download
    if architecture.startswith("r2plus1d"):
        shape = (3, 4, 64, 64)
    return torchvision.models.get_model(architecture, **settings), shape


def build(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """The model and one sample's shape. Its BatchNorms have random γ and β, and measured noise."""
    torch.manual_seed(0)
    model, shape = _create(name)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine:
            module.weight.uniform_(0.3, 0.8)
            module.weight[torch.rand(module.num_features) < 0.05] *= -1
            module.bias.normal_(0.3, 0.3)
        for parameter in module.parameters(recurse=False):
            # Zero heads and tiny layer scales would hide what comes before them.
            if parameter.abs().max() < 1e-4:
                parameter.normal_(0, 0.1)
    torch.optim.swa_utils.update_bn([torch.randn(4, *shape)], model)
    return model.eval(), shape


class Census(TorchDispatchMode):
    """Counts the BatchNorms and convolutions that run."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = self.convolutions = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.norms += "batch_norm" in func.__name__
        self.convolutions += func.__name__.startswith("conv")
        return func(*args, **(kwargs or {}))


def run(model: nn.Module, x: torch.Tensor) -> tuple[list[torch.Tensor], Census]:
    """The outputs, followed by those of forward_features, and what forward ran."""
    with Census() as census:
        outputs = tree_leaves(model(x))
    if hasattr(model, "forward_features"):
        outputs += tree_leaves(model.forward_features(x))
    return outputs, census


def error(expected: list[torch.Tensor], actual: list[torch.Tensor]) -> float:
    """The largest difference in any output, relative to that output's largest value."""
    gaps = [(e - a).abs().max() / e.abs().max() for e, a in zip(expected, actual, strict=True)]
    return float(torch.stack(gaps).max())


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def judge(name: str) -> tuple[str, list[str]]:
    """The verdict on one model, and the other cells of its row."""
    model, shape = build(name)
    state = copy.deepcopy(model.state_dict())
    unseen = torch.randn(3, *shape)
    expected, before = run(model, unseen)
    try:
        result = bnfold.fold(model, (torch.randn(1, *shape),), bench=False)
        actual, after = run(result.model, unseen)
    except Exception as failure:
        return "crashed", ["", "", "", "", f"{failure!r:.300}"]
    gap = error(expected, actual)
    is_untouched = all(map(torch.equal, state.values(), model.state_dict().values()))
    is_right = gap <= LIMIT and is_untouched and type(result.model) is type(model)

    # Put the first convolution 1% off, to show that the comparison would notice so early a fault.
    next(weight for weight in result.model.parameters() if weight.dim() > 2).mul_(1.01)
    faulty, _ = run(result.model, unseen)
    reasons = Counter(kept.reason for kept in result.report.kept)
    cells = [
        f"{before.norms} → {after.norms}",
        f"{before.convolutions} → {after.convolutions}",
        f"{gap:.0e}",
        f"{error(expected, faulty):.0e}",
        ", ".join(f"{count} {reason}" for reason, count in reasons.most_common()),
    ]
    return "ok" if is_right else "wrong", cells


@torch.no_grad()
def main(names: list[str]) -> int:
    warnings.simplefilter("ignore")
    errors = "Error", "With a planted fault"
    print_header("Model", "BatchNorm calls", "Convolutions", *errors, "Kept, by reason", "Verdict")
    verdicts: Counter[str] = Counter()
    for name in names:
        verdict, cells = judge(name)
        verdicts[verdict] += 1
        print_row(name, *cells, verdict)
    ok, wrong, crashed = (verdicts[verdict] for verdict in ("ok", "wrong", "crashed"))
    print(f"\n{ok} ok, {wrong} wrong and {crashed} crashed, of {len(names)}.")
    return int(ok < len(names))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or NAMES))
