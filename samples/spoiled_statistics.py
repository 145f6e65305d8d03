"""Spoil the sample's BatchNorm statistics, let bnfold notice, repair them, and fold.

python samples/spoiled_statistics.py        needs torch, safetensors and scikit-learn
"""

import torch
from digits import load_data, trained
from torch import nn

import bnfold


def main() -> None:
    train_images, _, test_images, test_labels = load_data()

    def show(label: str, model: nn.Module) -> None:
        with torch.no_grad():
            accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
        warnings = bnfold.inspect(model, inputs=train_images).warnings
        print(f"{label}: accuracy {accuracy:.1%}, {len(warnings)} warnings")
        for finding in warnings:
            print(f"  {finding.code}: {finding.layer}: {finding.message}")

    model = trained()
    show("trained", model)

    # A common accident: a run in training mode, on images that were not scaled down to 0..1.
    # No weight changes, since nothing is optimised, but the statistics follow the images.
    model.train()
    with torch.no_grad():
        for batch in (16 * test_images).split(64):
            model(batch)  # bnfold: ignore[BNF001]
    show("spoiled", model.eval())

    repaired = bnfold.recalibrate(model, train_images.split(64))
    show("recalibrated", repaired)
    show("folded", bnfold.fold(repaired, (test_images[:2],), bench=False).model)


if __name__ == "__main__":
    main()
