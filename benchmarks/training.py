"""Times the forward and backward pass of each contraction through torch, against torch's own.

Every operand needs a gradient. Another threaded torch operation runs, untimed, before each pass, so
that torch's threads are awake as they would be in a model.
"""

import argparse
import ctypes
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import einfuse as ef
from benchmarks import cases
from einfuse import dtypes
from einfuse.cli import peers, timing
from einfuse.cli.contest import closeness
from einfuse.execute import launcher
from einfuse.memory import allocator

OTHER_WORK = torch.ones(200_000)
SMALL_PROBLEMS = ("fem", "equivariant", "small_batched")


def step(function, leaves, seed):
    """Gives the seconds that the two passes took, and the gradients."""
    OTHER_WORK.sin()
    start = time.perf_counter()
    result = function(*leaves)
    forward = time.perf_counter() - start
    OTHER_WORK.sin()
    start = time.perf_counter()
    gradients = torch.autograd.grad(result, leaves, seed)
    # As `backward` does before it stores one, since torch may give a broadcast or a permuted view.
    gradients = [gradient.contiguous() for gradient in gradients]
    return forward + time.perf_counter() - start, gradients


def median_seconds(call):
    time.sleep(timing.QUIET_SECONDS)
    times = []
    while len(times) < 5 or sum(times) < timing.TRIAL_SECONDS:
        times.append(call()[0])
    return statistics.median(times)


def peak_megabytes(call):
    """How far the resident memory rises, once every allocator has given back what it was keeping."""

    def status(name):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1000

    launcher.spare_scratch[0] = None
    untouched = [
        ef.empty(least + 1, "uint8")
        for least, _, blocks in allocator.SHELVES
        for _ in range(2 * blocks)
    ]
    del untouched
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def measure(case, compiled):
    arrays = case.operands()
    leaves = [torch.from_numpy(array).requires_grad_() for array in arrays]
    functions = peers.torch_functions(case, arrays, peers.best_path(case.subscripts, arrays))
    rivals = {f"torch{order}": function for order, function in functions.items()}
    if compiled:
        torch.compiler.reset()
        rivals["torch.compile"] = torch.compile(list(functions.values())[-1], dynamic=False)
    seed = torch.randn_like(rivals["torch"](*leaves))
    calls = {name: partial(step, f, leaves, seed) for name, f in rivals.items()}
    ours = partial(step, partial(ef.einsum, case.subscripts), leaves, seed)

    wide = [
        leaf.detach().to(torch.promote_types(leaf.dtype, torch.float64)).requires_grad_()
        for leaf in leaves
    ]
    for mine, expected in zip(
        ours()[1], step(rivals["torch"], wide, seed.to(wide[0].dtype))[1], strict=True
    ):
        if not closeness(expected.resolve_conj().numpy(), dtypes.parse(case.dtype))(mine):
            raise SystemExit(f"{case.name}: a gradient is wrong")
    for call in calls.values():
        call()
    theirs = {name: median_seconds(call) for name, call in calls.items()}
    best, mine = min(theirs, key=theirs.get), median_seconds(ours)
    peer, mine = min(theirs[best], median_seconds(calls[best])), min(mine, median_seconds(ours))
    memory = [peak_megabytes(call) for call in (ours, calls[best])]
    print(
        f"{case.name:33}{mine * 1e3:8.2f}{peer * 1e3:9.2f} {best.split(',')[0]:14}{peer / mine:7.2f}x"
        f"{memory[0]:9.1f}{memory[1]:9.1f}",
        flush=True,
    )
    return peer / mine, max(memory[1], 0.1) / max(memory[0], 0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="families, or parts of case names (default: all)")
    parser.add_argument("--perturb", type=int, metavar="SEED", help="change the sizes")
    parser.add_argument("--torch-compile", action="store_true", help="race torch.compile too")
    options = parser.parse_args()
    print(
        f"{'case':33}{'ours, ms':>8}{'peer, ms':>9} {'fastest peer':14}{'ratio':>8}{'our MB':>9}{'peer MB':>9}"
    )
    groups = {}
    for case in cases.load(options.names, options.perturb):
        outcome = measure(case, options.torch_compile)
        for group in (
            case.family,
            *["the three small families"] * (case.family in SMALL_PROBLEMS),
            "all",
        ):
            groups.setdefault(group, []).append(outcome)
    print(f"\n{'':26}{'geometric mean':>15}{'worst':>8}{'peer memory over ours':>23}")
    for name, outcomes in groups.items():
        ratios, memory = np.transpose(outcomes)
        means = [statistics.geometric_mean(column) for column in (ratios, memory)]
        print(f"{name:26}{means[0]:14.2f}x{min(ratios):7.2f}x{means[1]:22.2f}x")


if __name__ == "__main__":
    main()
