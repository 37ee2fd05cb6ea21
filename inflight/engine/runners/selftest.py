"""A model's kernels against the reference kernels, at the model's own shapes. On a GPU this runs at every start."""

from inflight.errors import InflightError
from inflight.kernels.reference_checks import ReferenceChecks
from inflight.models.decoder import Model

FEW = 256  # the side of a matrix that no kernel is specialised on


def kernel_errors(model: Model, block_size: int) -> dict[str, float]:
    """Each kernel's error, as a share of what its precision allows."""
    checks, config = ReferenceChecks(model.kernels), model.config
    gated, biased = config.family.gated, bool(config.biases)
    norm = checks.make_norm(config.width, config.family.layer_norm)
    up = config.mlp_width * (1 + gated)
    errors = {
        "norm": checks.product(FEW, config.width, norm=norm, biased=biased),
        "activation": checks.product(up, FEW, activation=config.activation, gated=gated, biased=biased),
        "linear": checks.product(FEW, config.mlp_width, biased=biased),
        "sample": checks.sample(config.vocab_size),
    }
    for window, attention in {layer.attention.window: layer.attention for layer in model.layers}.items():
        errors["windowed attention" if window else "attention"] = checks.attention(
            model.cache_shape(block_size), attention
        )
    return errors


def verify_kernels(model: Model, block_size: int) -> None:
    if wrong := [name for name, error in kernel_errors(model, block_size).items() if error > 1]:
        raise InflightError(
            f"These kernels give wrong results on this device: {', '.join(wrong)}. "
            "Use --backend reference, and report what `inflight check` prints."
        )
