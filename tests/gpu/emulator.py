"""Runs a GPU's kernels on the host, from the very IR that becomes their PTX.

Each thread has a stack of its own, and runs until it reaches a barrier or a shuffle. One warp gets
as far ahead as it may before the next starts, so a missing barrier shows in some order of threads.
"""

import ctypes
import re
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from einfuse.codegen.builder.ir import I32, I64, POINTER, VOID, WORD, Module, Variable
from einfuse.planning.target import WARP
from einfuse.runtime import jit
from einfuse.runtime.host import best_target
from einfuse.runtime.support import field, python_address
from tests.support import guarded

MAX_THREADS, STACK_BYTES, CONTEXT_BYTES = 256, 1 << 19, 8192
_THREAD, _BLOCK, _SHARED, _PARAMETERS, _KERNEL, _CONTEXTS, _STACKS, _ERRORS = range(8)
_STOPS, _TURNS, _SLOTS = (8 + n * MAX_THREADS for n in range(3))
"""Words of the state. For each thread: where it stopped, its count of shuffles, and two values."""
_DONE, _AT_SHUFFLE, _FIRST_BARRIER = range(3)
ERRORS = {
    1: "a misaligned access",
    2: "only some of a warp's threads reached a shuffle",
    4: "the threads of a block did not all reach the same barrier",
}
ORDERS = {
    "forwards": np.arange,
    "backwards": lambda count: np.arange(count)[::-1],
    "shuffled": lambda count: np.random.default_rng(count).permutation(count),
}


class KernelFault(Exception):
    pass


def _word(b, index):
    b.module.declarations["state"] = "@emulator_state = external global i8"
    return b.symbol("emulator_state") + WORD * index


def _fail_if(b, condition, error):
    with b.when(condition):
        _word(b, _ERRORS).store(_word(b, _ERRORS).load(I64) | error)


def _context(b, thread):
    """The scheduler's follows the last thread's."""
    return _word(b, _CONTEXTS).load(POINTER) + thread * CONTEXT_BYTES


def _stop(b, reason):
    thread = _word(b, _THREAD).load(I64)
    _word(b, _STOPS + thread).store(reason)
    b.call("swapcontext", I32, _context(b, thread), _context(b, MAX_THREADS))


def _emit_intrinsics(module):
    with module.function("emulate_barrier", VOID, [I64]) as b:
        _stop(b, b.arguments[0])
    with module.function("emulate_shuffle", I32, [I32] * 4) as b:
        _, value, distance, _ = b.arguments
        thread = _word(b, _THREAD).load(I64)
        turns = _word(b, _TURNS + thread)
        turns.store(turn := turns.load(I64) ^ 1)
        # In turns, since a partner may have gone on to its next shuffle before this one is read.
        _word(b, _SLOTS + 2 * thread + turn).store(value)
        _stop(b, _AT_SHUFFLE)
        b.give(_word(b, _SLOTS + 2 * (thread ^ distance.cast("zext", I64)) + turn).load(I32))
    with module.function("emulate_access", VOID, [POINTER, I64]) as b:
        address, alignment = b.arguments
        _fail_if(b, (address.cast("ptrtoint", I64) & (alignment - 1)).differs(0), 1)
    for name, word in (("tid", _THREAD), ("ctaid", _BLOCK)):
        with module.function(f"emulate_{name}", I32, []) as b:
            b.give(_word(b, word).load(I32))
    with module.function("emulate_shared", POINTER, []) as b:
        b.give(_word(b, _SHARED).load(POINTER))


def _emit_scheduler(module):
    with module.function("thread_main", VOID, [], internal=True) as b:
        b.call(_word(b, _KERNEL).load(POINTER), VOID, _word(b, _PARAMETERS).load(POINTER))
        _stop(b, _DONE)

    with module.function("run_blocks", VOID, [POINTER, I64, POINTER, I64, I64]) as b:
        blocks, block_count, threads, thread_count, shared_bytes = b.arguments

        def stop_of(n):
            return _word(b, _STOPS + field(threads, n, I64)).load(I64)

        with b.loop(0, block_count) as block:
            _word(b, _BLOCK).store(field(blocks, block, I64))
            b.call(
                "memset",
                POINTER,
                _word(b, _SHARED).load(POINTER),
                b.constant(I32, 255),
                shared_bytes,
            )
            with b.loop(0, thread_count) as thread:
                context = _context(b, thread)
                # The stack's address and size, in a ucontext_t.
                (context + 16).store(_word(b, _STACKS).load(POINTER) + thread * STACK_BYTES)
                (context + 32).store(STACK_BYTES)
                b.call("makecontext", VOID, context, b.symbol("thread_main"), b.constant(I32, 0))
                _word(b, _TURNS + thread).store(0)
            with b.repeat() as more_barriers:
                with b.loop(0, thread_count, WARP) as first, b.repeat() as more_shuffles:
                    with b.loop(first, b.minimum(first + WARP, thread_count)) as n:
                        _word(b, _THREAD).store(thread := field(threads, n, I64))
                        b.call("swapcontext", I32, _context(b, MAX_THREADS), _context(b, thread))
                        differs = stop_of(n).equals(_AT_SHUFFLE) ^ stop_of(first).equals(
                            _AT_SHUFFLE
                        )
                        _fail_if(b, differs, 2)
                    is_sound = _word(b, _ERRORS).load(I64) < 2
                    more_shuffles.value = stop_of(first).equals(_AT_SHUFFLE) & is_sound
                is_split = Variable(stop_of(0).equals(_AT_SHUFFLE))
                with b.loop(0, thread_count, carrying=[is_split]) as n:
                    is_split.value |= stop_of(n).differs(stop_of(0))
                _fail_if(b, is_split.value, 4)
                more_barriers.value = stop_of(0).differs(_DONE) & ~is_split.value


class _Machine:
    def __init__(self):
        self.state = np.zeros(_SLOTS + 2 * MAX_THREADS, np.int64)
        self.contexts = np.zeros((MAX_THREADS + 1, CONTEXT_BYTES), np.uint8)
        self.stacks = np.empty((MAX_THREADS, STACK_BYTES), np.uint8)
        self.state[[_CONTEXTS, _STACKS]] = self.contexts.ctypes.data, self.stacks.ctypes.data
        for context in self.contexts:
            ctypes.CDLL(None).getcontext(ctypes.c_void_p(context.ctypes.data))
        module = Module()
        _emit_intrinsics(module)
        _emit_scheduler(module)
        imports = {name: python_address(name) for name in ("swapcontext", "makecontext", "memset")}
        self.code = _load(str(module), imports | {"emulator_state": self.state.ctypes.data})
        names = re.findall(r"define \w+ @(emulate_\w+)", str(module))
        self.intrinsics = {name: self.code.address(name) for name in names}
        self.run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(self.code.address("run_blocks"))


_machine = cache(_Machine)


def _load(ir, imports):
    target = best_target()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=0, jit=True
    )
    with (
        jit.lock,
        machine,
        llvm.create_context() as context,
        llvm.parse_assembly(ir, context) as module,
    ):
        module.verify()
        return jit.Code(machine.emit_object(module), target, imports)


def _lowered(ir):
    """For the host, with a function for each kernel that takes its parameters from an array."""
    barriers = iter(range(_FIRST_BARRIER, 1 << 30))
    for pattern, replacement in (
        (r"^(declare .*@llvm\.nvvm|@shared\d+ =).*$", ""),
        (r'ptx_kernel | "nvvm\.maxntid"="\d+"| syncscope\("device"\)', ""),
        (r"addrspacecast .*", "call ptr @emulate_shared()"),
        (r"@llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x", r"@emulate_\1"),
        (r"@llvm\.nvvm\.shfl\.sync\.bfly\.i32", "@emulate_shuffle"),
        (r"@llvm\.nvvm\.barrier0\(\)", lambda _: f"@emulate_barrier(i64 {next(barriers)})"),
        (r"^.*, ptr (%\w+), align ([248])$", r"  call void @emulate_access(ptr \1, i64 \2)\n\g<0>"),
    ):
        ir = re.sub(pattern, replacement, ir, flags=re.MULTILINE)
    lines = [ir, "declare ptr @emulate_shared()", "declare void @emulate_barrier(i64)"]
    lines += ["declare i32 @emulate_tid()", "declare i32 @emulate_ctaid()"]
    lines += [
        "declare i32 @emulate_shuffle(i32, i32, i32, i32)",
        "declare void @emulate_access(ptr, i64)",
    ]
    for name, parameters in re.findall(r"define void @(stage\d+)\((.*?)\)", ir):
        lines.append(f"define void @call_{name}(ptr %all) {{")
        for n, parameter in enumerate(filter(None, parameters.split(", "))):
            lines.append(f"  %p{n} = getelementptr i64, ptr %all, i64 {n}")
            lines.append(f"  %a{n} = load {parameter.split()[0]}, ptr %p{n}")
        lines += [f"  call void @{name}({parameters})", "  ret void", "}"]
    return "\n".join(lines)


class Kernel:
    def __init__(self, code, ir, name):
        self.code, self.address = code, code.address(f"call_{name}")
        parameters, threads, body = re.search(
            rf'@{name}\(([^)]*)\)[^{{]*"nvvm.maxntid"="(\d+)"(.*?)\n}}', ir, re.DOTALL
        ).groups()
        self.types, self.max_threads = re.findall(r"(\w+) %", parameters), int(threads)
        shared = re.search(r"addrspace\(3\) (@\w+)", body)
        self.shared_bytes = int(re.search(rf"{shared[1]} = .*?\[(\d+) x", ir)[1]) if shared else 0

    def run(self, blocks, threads, parameters, order):
        machine, arrange = _machine(), ORDERS[order]
        shared, values = guarded(self.shared_bytes, True), np.array(parameters, np.uint64)
        addresses = shared.ctypes.data, values.ctypes.data, self.address, 0
        machine.state[[_SHARED, _PARAMETERS, _KERNEL, _ERRORS]] = addresses
        lanes = arrange(min(threads, WARP))
        numbers = (arrange(threads // len(lanes))[:, None] * WARP + lanes).ravel()
        grid = arrange(blocks).copy()
        machine.run(grid.ctypes.data, blocks, numbers.ctypes.data, threads, self.shared_bytes)
        if found := [text for bit, text in ERRORS.items() if machine.state[_ERRORS] & bit]:
            raise KernelFault(found[0])


def compile_kernels(ir):
    """By name."""
    code = _load(_lowered(ir), _machine().intrinsics)
    return {name: Kernel(code, ir, name) for name in re.findall(r"ptx_kernel void @(\w+)", ir)}
