"""On a GPU, every start compares the model's kernels with the reference kernels."""

from collections.abc import Mapping

from inflight.errors import InflightError


def verify_kernels(errors: Mapping[str, float]) -> None:
    """`errors` are from `Model.kernel_errors`."""
    if wrong := [name for name, error in errors.items() if error > 1]:
        raise InflightError(
            f"These kernels give wrong results on this device: {', '.join(wrong)}. "
            "Use --backend reference, and report what `inflight check` prints."
        )
