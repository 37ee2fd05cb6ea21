"""How each quantized format lays a matrix out over several tensors. All are read into `Quantized`."""

from collections.abc import Callable, Container
from dataclasses import dataclass

import torch
from torch import Tensor

from inflight.errors import InflightError
from inflight.kernels.quantized import Code, Quantized
from inflight.models.checkpoints.quantization import Scheme

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight outputs


def packed_names(name: str) -> tuple[str, str, str]:
    """Where a matrix may be, if not under its own name: for GPTQ and AWQ, for compressed-tensors, and for MXFP4."""
    return name.removesuffix("weight") + "qweight", name + "_packed", name + "_blocks"


@dataclass(frozen=True)
class MatrixReader:
    scheme: Scheme
    name: str  # that the matrix would have as floats
    stored: Container[str]
    read: Callable[[str], Tensor]

    def matrix(self) -> tuple[Tensor | Quantized, tuple[int, ...]]:
        """The matrix, and its shape. Stacked matrices that stay quantized come one under the other."""
        words, packed, blocks = packed_names(self.name)
        try:
            if words in self.stored and self.scheme.method in ("gptq", "gptq_v2", "awq"):
                return self._gptq_or_awq(words.removesuffix("qweight"))
            if blocks in self.stored:
                return self._scaled("fp4", _unpacked(self.read(blocks).flatten(-2), 4), self._beside("_scales"))
            return self.unpack(self.read(packed if packed in self.stored else self.name))
        except (RuntimeError, IndexError, ValueError) as error:  # torch's, for tensors that do not fit together
            raise self._unexplained(f"The parts of {self.name} do not fit together ({error})") from error

    def _beside(self, suffix: str) -> Tensor:
        return self.read(self.name + suffix)

    def _optional(self, suffix: str) -> Tensor | None:
        return self._beside(suffix) if self.name + suffix in self.stored else None

    def _gptq_or_awq(self, module: str) -> tuple[Quantized, tuple[int, ...]]:
        """Their tensors have inputs first. GPTQ packs neighbouring inputs into a word, and AWQ outputs."""
        words, zeros, scales = (self.read(module + part) for part in ("qweight", "qzeros", "scales"))
        if self.scheme.method == "awq":
            codes, zeros = (_unpacked(it, 4).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1) for it in (words, zeros))
            return self._scaled("int4", codes.T.contiguous(), scales.T, zeros.T)
        bits = 8 if zeros.shape[1] * 4 == words.shape[1] else 4
        if self.scheme.method == "gptq":  # stored less one, in whole words: a zero of 0 borrows from its neighbour
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        groups = self.read(module + "g_idx") if module + "g_idx" in self.stored else None
        code: Code = "int4" if bits == 4 else "int8"
        return self._scaled(code, _unpacked(words.T, bits), scales.T, _unpacked(zeros, bits).T, groups)

    def unpack(self, stored: Tensor) -> tuple[Tensor | Quantized, tuple[int, ...]]:
        """compressed-tensors, ModelOpt and block FP8 add to the matrix's name, and its type tells them apart."""
        if stored.dim() < 2 or (stored.dtype.itemsize > 1 and stored.dtype != torch.int32):
            return stored, stored.shape
        scales = self._beside("_scale_inv" if self.name + "_scale_inv" in self.stored else "_scale")
        if stored.dtype == torch.uint8:
            whole, inverse = self._optional("_scale_2"), self._optional("_global_scale")  # of NVFP4
            scales = scales if whole is None else scales.float() * whole.float()
            return self._scaled("fp4", _unpacked(stored, 4), scales if inverse is None else scales.float() / inverse)
        zeros, groups = self._optional("_zero_point"), self._optional("_g_idx")
        if stored.is_floating_point():
            if zeros is not None and zeros.float().any():
                raise InflightError(f"{self.name} is FP8 with zero points, which is not implemented: choose another.")
            weight, shape = self._scaled("fp8", stored.view(torch.uint8), scales, None, groups)
            if stored.dtype != torch.float8_e4m3fn:  # the rarer kinds have no kernel
                return (stored.float().flatten(0, -2) * weight.for_each_input(weight.scales)).view(shape), shape
            return weight, shape
        if stored.dtype == torch.int32:
            *_, outputs, inputs = self._beside("_shape").tolist()
            bits = 8 if stored.shape[-1] == -(-inputs // 4) else 4
            codes = _unpacked(stored, bits)[..., :inputs]
        else:
            bits = 4 if self.scheme.coding.code == "int4" and stored.min() >= -8 and stored.max() < 8 else 8
            codes = stored.view(torch.uint8) + (1 << bits - 1)
        # Its integers are signed. Words hold them plus half of their range, which is how we want them.
        if zeros is None:
            zeros = torch.full(scales.shape, 1 << bits - 1, dtype=torch.uint8)
        elif zeros.dtype == stored.dtype == torch.int32:
            zeros = _unpacked(zeros.mT, bits)[..., :outputs].mT
        else:
            zeros = (zeros.int() + (1 << bits - 1)).byte()
        return self._scaled("int4" if bits == 4 else "int8", codes, scales, zeros, groups)

    def _scaled(
        self, code: Code, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, groups: Tensor | None = None
    ) -> tuple[Quantized, tuple[int, ...]]:
        """Scales and zeros come one for the tensor, for each row, or for each block."""
        *stacked, rows, columns = codes.shape
        given = f"The scales of {self.name} are {list(scales.shape)} of {scales.dtype}"
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)  # powers of two
        scales = scales if scales.dim() == codes.dim() else scales.reshape(*stacked, -1, 1)
        blocks = {(rows, columns), (1, columns), *self.scheme.blocks}
        if groups is not None and groups.max() >= 0:  # compressed-tensors leaves -1 where it has not reordered
            size = int(groups.bincount().max())
            if groups.shape != (columns,) or groups.max() >= scales.shape[-1]:
                raise self._unexplained(f"The g_idx of {self.name} does not fit its scales")
            blocks, groups = {(1, size)}, None if groups.equal(torch.arange(columns) // size) else groups.long()
        else:
            groups = None
        fitting = {
            (min(height, rows), min(width, columns))
            for height, width in blocks
            if scales.shape == (*stacked, -(-rows // height), -(-columns // width))
        }
        if len(fitting) != 1 or not scales.is_floating_point():
            raise self._unexplained(given)
        height, width = fitting.pop()
        zeros = torch.zeros_like(scales, dtype=torch.uint8) if zeros is None else zeros.reshape(scales.shape)
        by_row = (it.repeat_interleave(height, dim=-2)[..., :rows, :].flatten(0, -2) for it in (scales.float(), zeros))
        return Quantized(code, codes.flatten(0, -2), *by_row, width, groups), codes.shape  # type: ignore[call-arg,arg-type]

    def _unexplained(self, what: str) -> InflightError:
        return InflightError(
            f"{what}, which quantization_config does not explain: "
            "use the config.json that was saved with these weights."
        )


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Along the last dimension, a byte for each number. The lowest bits come first."""
    each = words.contiguous().view(torch.uint8)
    return each if bits == 8 else torch.stack([each & 15, each >> 4], dim=-1).flatten(-2)
