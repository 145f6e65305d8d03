"""Why a BatchNorm stays. The codes are public; docs/folding.md has an entry for each.

A fold sends a BatchNorm's scale and shift through the graph to layers that can absorb them. Where
it meets a node or tensor that it cannot get past, it raises `Blocked` with a `Reason`. The report
then prints "Conv 'conv1' mixes in zeros, ...", followed by the reason's hint.
"""

from enum import Enum


class Reason(Enum):
    """A public code, which several reasons may share, a description of the blocker, and a hint.

    The most useful come first: of two blockers, the report shows the earlier. No hint names
    --leftover, which writes a BatchNorm that stays as other operators, because the report suggests
    that only where it would work.
    """

    KEPT = (
        "kept",
        "is protected by the keep option",
        "Drop the pattern that matches it.",
    )
    BATCH_STATISTICS = (
        "batch-statistics",
        "normalises with the statistics of its input",
        "Train with running statistics, and run or export in eval mode.",
    )
    LAYER_NORM = (
        "batch-statistics",
        "is a LayerNorm as tf2onnx spells it, with the statistics of each position",
        "No LayerNorm folds. If the target lacks this operator, write the norm out in arithmetic.",
    )
    NOT_RUN = (
        "not-run",
        "did not run on the example inputs",
        "Add an example call, or a method, that reaches it.",
    )
    UNMIRRORED = (
        "quantized",
        "has a quantized level, such as -128, that a negative scale would mirror out of range",
        "Train with a narrow range, such as -127 to 127.",
    )
    SHARED_STEP = (
        "quantized",
        "is quantized per tensor, or along another axis than its outputs, so it takes only one "
        "factor for all",
        "Quantize weights per output channel, or fuse layer and BatchNorm before training.",
    )
    BLOCKED_STEPS = (
        "quantized",
        "has a weight with blocked scales",
        "Quantize this layer per output channel.",
    )
    COARSE_STEPS = (
        "quantized",
        "has a weight or bias that is dequantized in a narrower type, which would round the fold",
        "Export the scales in the layer's own type.",
    )
    BIAS_TOO_LARGE = (
        "quantized",
        "would get a bias too large for int32, in a channel whose scale is near zero",
        "Prune channels whose scale is near zero.",
    )
    BIAS_TOO_COARSE = (
        "quantized",
        "would get an int32 bias whose rounding moves its output by over 1%",
        "Quantize with finer steps.",
    )
    BETWEEN_QUANTIZERS = (
        "quantized",
        "has a float weight between two quantizers, which a runtime would round after the fold",
        "Quantize this layer's weight too, or fold the float model before you quantize it.",
    )
    QUANTIZED_FORM = (
        "quantized",
        "is quantized in a type or form that bnfold does not handle",
        "Export 8- or 16-bit integer weights behind DequantizeLinear, with a float or int32 bias.",
    )
    QUANTIZED_NORM = (
        "quantized",
        "has quantized parameters of its own",
        "Fold the float model before you quantize it.",
    )
    QUANTIZED = (
        "quantized",
        "is quantized, or next to a quantizer",
        "Export the model to ONNX with QuantizeLinear and DequantizeLinear, and fold that file.",
    )
    QUANTIZER = (
        "quantized",
        "is a quantizer, and no fold may cross or change one",
        "Train with no quantizer between a layer and its BatchNorm.",
    )
    QUANTIZED_INPUT = (
        "quantized",
        "has a quantized weight, which absorbs nothing at its input",
        "Fold the float model before you quantize it.",
    )
    HOOK = (
        "hook",
        "is seen by a hook",
        "Remove the hook or patched forward (accelerate: remove_hook_from_submodules), fold, "
        "and add it again.",
    )
    OVERRIDABLE = (
        "initializer-input",
        "has weights that a caller may override",
        "Drop --keep-initializer-inputs, or take the weights out of the model's inputs.",
    )
    DYNAMIC_WEIGHTS = (
        "dynamic-weights",
        "has weights that are not stored constants",
        "Store the weights as plain constants or parameters.",
    )
    INLINE = (
        "inline-code",
        "runs inside Python or TorchScript code that bnfold cannot rewrite",
        "Make it a plain submodule of its own, and fold before scripting.",
    )
    SHARED = (
        "shared-layer",
        "is used in several places that would need different weights",
        "Give each use its own copy of the layer.",
    )
    OTHER_PATH = (
        "other-path",
        "may be used in another way on a call that the examples did not make",
        "Fold the exported program, or save to .pt2 or .onnx: these have only one path.",
    )
    UNSAVED = (
        "other-path",
        "has numbers that no state dict holds, so unfolded weights could be loaded unnoticed",
        "Fold the exported program, or save to .pt2 or .onnx.",
    )
    OWN_CODE = (
        "inline-code",
        "is in a module whose code cannot be replaced, since it may do more than the examples show",
        "Fold the exported program, or save to .pt2 or .onnx. Or make it a plain submodule.",
    )
    OTHER_SIZES = (
        "unknown-shape",
        "may put the channels in other places at other input sizes",
        "Fold the exported program, or save to .pt2 or .onnx: these state their sizes.",
    )
    BLOCK = (
        "block-boundary",
        "enters or leaves a block, which must take and return what it did",
        "Fold the exported program, or save to .pt2 or .onnx: these fold across blocks.",
    )
    LAST_LAYER = (
        "last-layer",
        "is the input of a last layer, and must not change in case the head is cut off",
        "Fold the exported program, or save to .pt2 or .onnx: these fold into the last layer.",
    )
    OUT_OF_RANGE = (
        "out-of-range",
        "would get weights that its number type cannot hold",
        "Fold in float32 and convert afterwards, or keep this layer in float32.",
    )
    ILL_CONDITIONED = (
        "ill-conditioned",
        "would lose too much precision, from a scale near zero or a very large shift",
        "Prune channels whose scale is near zero, or fold in a wider number type.",
    )
    UNLIKE_RANGES = (
        "unlike-ranges",
        "holds raw inputs of unlike ranges, brought to one range, as an int8 quantizer needs",
        "Leave this step in the model.",
    )
    UNKNOWN_SHAPE = (
        "unknown-shape",
        "needs sizes that the model does not state",
        "Export with fixed channel and image sizes, or try --simplify.",
    )
    NEGATIVE_SCALE = (
        "negative-scale",
        "lets only a positive scale through, and some channels are negative",
        "Put the BatchNorm right after its layer when you next train.",
    )
    ZERO_PADDING = (
        "zero-padding",
        "mixes in zeros, so a shift would be wrong at the borders",
        "Pad by reflection or put the BatchNorm after the layer when you next train.",
    )
    OTHER_AXIS = (
        "other-axis",
        "works along another axis than the BatchNorm's channels",
        "Check that the BatchNorm is on the axis you meant.",
    )
    CONFLICT = (
        "conflicting-paths",
        "is reached by two paths that need different changes",
        "Put the BatchNorm right after its layer when you next train.",
    )
    NO_GAIN = (
        "no-gain",
        "would need a bias that it cannot hold for free",
        "Give the layer a bias.",
    )
    TOO_LARGE = (
        "region-too-large",
        "is part of a region too large to rescale",
        "Put the BatchNorm right after its layer when you next train.",
    )
    CAPTURED = (
        "subgraph-boundary",
        "crosses the boundary of a subgraph, so its value must not change",
        "Keep the layer and its BatchNorm in the same branch or loop body.",
    )
    ESCAPES = (
        "escapes",
        "is visible outside the traced call, so its value must not change",
        "Do not store or hand out the tensor between the layer and its BatchNorm.",
    )
    ONLY_SCALES_PASS = (
        "no-rule",
        "lets a scale through, but no shift",
        "Put the BatchNorm right after its layer when you next train.",
    )
    NO_RULE = (
        "no-rule",
        "is an operator, or a use of one, that bnfold has no rule for",
        "If it is linear, ask for a rule.",
    )
    NONLINEAR = (
        "nonlinear",
        "is not linear",
        "Put the BatchNorm right after a Conv or Linear when you next train.",
    )
    BOUNDARY = (
        "model-boundary",
        "is an input or output of the model, so its value must not change",
        "Remove that output if nobody reads it.",
    )

    def __init__(self, code: str, predicate: str, hint: str) -> None:
        self.code = code
        self.predicate = predicate
        self.hint = hint

    @property
    def rank(self) -> int:
        """Its place in the list above."""
        return list(Reason).index(self)


class Blocked(Exception):
    """A scale or shift met a node or tensor that can neither absorb it nor let it through."""

    def __init__(self, reason: Reason, name: str, kind: str) -> None:
        self.reason = reason
        self.name = name
        self.kind = kind

    def __str__(self) -> str:
        return f"{self.kind} '{self.name}' {self.reason.predicate}"
