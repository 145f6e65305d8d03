"""Tell the operators that are known not to be linear from those that merely have no rule."""

from bnfold.torch.trace.calls import Call, Trace

_ACTIVATIONS = """
    relu relu6 leaky_relu prelu rrelu rrelu_with_noise elu selu celu gelu glu silu mish sigmoid
    log_sigmoid tanh hardtanh hardsigmoid hardswish hardshrink softshrink softplus threshold
"""
_FUNCTIONS = """
    abs sign sgn round floor ceil trunc frac remainder fmod clamp clamp_min clamp_max clip pow
    square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p logit erf erfc sin cos tan sinh
    cosh asin acos atan atan2 hypot maximum minimum eq ne lt le gt ge
"""
_STATISTICS = """
    max min amax amin argmax argmin median sort argsort topk cummax cummin prod cumprod std var
    std_mean var_mean logsumexp cdist cosine_similarity
"""
_NONLINEAR = frozenset(f"{_ACTIVATIONS} {_FUNCTIONS} {_STATISTICS}".split())
_FAMILIES = ("softmax", "attention", "_norm", "max_pool")
_PRODUCTS = frozenset(
    {"mul", "addcmul", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "dot", "outer"}
)
_DIVISIONS = frozenset({"div", "true_divide", "floor_divide"})


def is_nonlinear(call: Call, trace: Trace) -> bool:
    """Whether the call is known to be nonlinear in the operands that follow from the input."""
    if "::" in call.name:
        return False
    varying = [value for value in call.inputs if trace.facts[value].from_input]
    if call.name in _PRODUCTS:
        return len(varying) > 1
    if call.name in _DIVISIONS:
        rounds = call.name == "floor_divide" or bool(call.named.get("rounding_mode"))
        return rounds or any(value is call.named["other"] for value in varying)
    return call.name in _NONLINEAR or any(word in f"_{call.name}" for word in _FAMILIES)
