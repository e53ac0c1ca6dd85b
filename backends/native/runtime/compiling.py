"""From LLVM IR to functions that Python can call."""

from __future__ import annotations

import base64
import ctypes
import hashlib
import os
import re
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from gradsmith.backends.native.runtime.disk_cache import cache_folder, read_cached, write_cached
from gradsmith.backends.native.runtime.linking import external_address

CREW_BYTES = 768  # of `%Crew` in support.ll
METH_FASTCALL = 0x80
OPTIMISE = "; optimise\n"  # starts the IR that repays LLVM's whole pipeline


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(llvm.get_host_cpu_name(), features, opt=2, jit=True)


def object_code(text: str, machine: llvm.TargetMachine) -> bytes:
    """The IR is vectorised and its invariants are hoisted already, so few passes are needed."""
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        options = llvm.PipelineTuningOptions(2)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, options)
        if text.startswith(OPTIMISE):
            passes = builder.getModulePassManager()
        else:
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.add_aggressive_dce_pass()
        passes.run(module, builder)
        # Addresses are in good form already, and this pass can take half of the time. The option
        # is the whole process's, so it is put back for others who use llvmlite.
        llvm.set_option("", "-disable-lsr=1")
        try:
            return machine.emit_object(module)
        finally:
            llvm.set_option("", "-disable-lsr=0")


def load(packed: str) -> llvm.ExecutionEngine:
    """Machine code for compressed IR, from the disk cache if it is there."""
    text, machine = zlib.decompress(base64.b64decode(packed)).decode(), target_machine()
    if machine.triple.startswith("x86") and "; PAUSE" in text:
        text = text.replace("; PAUSE", "call void @llvm.x86.sse2.pause()")
        text += "declare void @llvm.x86.sse2.pause()\n"
    for symbol in re.findall(r"^declare \S+ @((?:Py|scipy\.)[\w.]+)", text, re.MULTILINE):
        if not llvm.address_of_symbol(symbol):
            if not (address := external_address(symbol)):
                raise ImportError(f"this code calls {symbol}, which is not installed")
            llvm.add_symbol(symbol, address)
    host = machine.triple, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    key = hashlib.sha256(f"{llvmlite.__version__}{host}{text}".encode()).hexdigest()
    folder = cache_folder()
    code = read_cached(folder / f"{key}.kernel") if folder else None
    if code is None:
        code = object_code(text, machine)
        if folder:
            write_cached(folder / f"{key}.kernel", code)
    llvm.check_jit_execution()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def install_support(prefix: str, packed: str) -> None:
    """Load what all kernels share, once in a process and for good: its threads outlive modules."""
    if llvm.address_of_symbol(f"{prefix}enter"):
        return
    engine = load(packed)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    if hasattr(os, "register_at_fork"):
        crew = engine.get_global_value_address(f"{prefix}crew")
        os.register_at_fork(after_in_child=lambda: ctypes.memset(crew, 0, CREW_BYTES))
    for name in ("allocate", "far_sin", "heed_signals", "share", "enter"):
        llvm.add_symbol(prefix + name, engine.get_function_address(prefix + name))


def machine_code(prefix: str, support: str, kernels: str) -> Callable[..., Any]:
    """A decorator that puts a kernel's machine code in the place of its Python form.

    The Python form is for reading: both were written from one loop program, and editing it
    changes nothing. The result does not check its arguments.
    """
    install_support(prefix, support)
    engine = load(kernels)
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_char_p, ctypes.py_object, ctypes.c_void_p
    )
    new_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))

    def compiled(
        symbol: str,
        inputs: str,
        buffers: int,
        results: str = "",
        failures: Sequence[tuple[type[BaseException], str, str]] = (),
        is_brief: bool = False,
    ) -> Callable[[Any], Any]:
        def fail(number: int, address: int) -> None:
            error, message, codes = failures[number - 1]
            slots = np.frombuffer(ctypes.string_at(address, 8 * len(codes)), np.int64)
            values = [
                np.dtype(code).type(slot.view(np.float64)) if code in "fd" else slot.astype(code)
                for slot, code in zip(slots, codes, strict=True)
            ]
            raise error(message.format(*values))

        count = len(inputs) + buffers
        room = count + max([len(results), *[len(codes) for _, _, codes in failures]])
        fields = engine.get_function_address(symbol), count, buffers, len(results), room, is_brief
        # An array's pointer to its data follows the head that all objects have.
        description = struct.pack("7Q", *fields, object.__basicsize__)
        description += f"{inputs}{'a' * buffers}{results}".encode()
        name = ctypes.create_string_buffer(symbol.encode())
        entry = llvm.address_of_symbol(f"{prefix}enter")
        method = struct.pack("PPiP", ctypes.addressof(name), entry, METH_FASTCALL, 0)
        function = new_function(method, (description, fail, engine, name, method), None)
        return lambda _: function

    return compiled
