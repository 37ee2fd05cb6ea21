"""cross_compile.py TRIPLE CPU FEATURES: print the default kernels' assembly for a processor that may not be here."""

import re
import sys

import numba
import numpy as np
from llvmlite import binding

from inflight.kernels.cpu.primitives import jit

triple, name, features = sys.argv[1:]
# The kernels are laid out for the target, and LLVM's code for them is taken before it is made into the host's.
jit.FEATURES = frozenset(features.replace("+", "").split(","))
jit.LANES, jit.REGISTERS, jit.CROSSED = 16 if "avx512bw" in jit.FEATURES else 4, 32, False


def print_assembly(library):
    source = re.sub(r'target (triple|datalayout) = ".*"', "", str(library._final_module))
    source = source.replace("@llvm.x86.atomic", "@atomic")  # of Numba's reference counts
    machine = binding.Target.from_triple(triple).create_target_machine(name, features)
    print(machine.emit_assembly(binding.parse_assembly(source)))
    sys.exit()


def main():
    from numba.core.codegen import JITCodeLibrary

    from inflight.kernels.cpu.program import run

    finalize = JITCodeLibrary._finalize_final_module
    JITCodeLibrary._finalize_final_module = lambda it: print_assembly(it) if it.name == "run" else finalize(it)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    types = (np.empty(0, kind) for kind in (np.uint8, np.uint8, np.uint8, np.int16, np.uint8, np.int8))
    run.compile(tuple(map(numba.typeof, (np.empty((1, 1), np.int64), 1, *types))))


main()
