"""Times whole programs: PySCF's coupled cluster, and a contraction of Dask arrays."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np

import einfuse as ef
from einfuse.cli import timing

WATER = "O 0 0 0; H 0 -0.757 0.587; H 0 0.757 0.587"
RUNS = {"cc-pVDZ": (50, 5), "cc-pVTZ": (2, 2)}
"""For each basis, the most iterations, and how many times each contender runs."""


def coupled_cluster(basis, iterations, backend, on_disk=False):
    """GCCSD on water. Gives the correlation energy, and the seconds from the integrals to that."""
    from pyscf import cc, gto, lib, scf
    from pyscf.cc import gccsd, gintermediates

    lib.numpy_helper.EINSUM_BACKEND = "pytblis" if backend == "pytblis" else None
    gccsd.einsum = gintermediates.einsum = ef.einsum if backend == "einfuse" else lib.einsum
    solver = cc.GCCSD(scf.RHF(gto.M(atom=WATER, basis=basis, verbose=0)).run().to_ghf())
    solver.max_cycle = iterations
    integrals = gccsd._make_eris_outcore(solver) if on_disk else solver.ao2mo()
    start = time.perf_counter()
    solver.kernel(eris=integrals)
    return float(solver.e_corr), time.perf_counter() - start


def in_a_new_process(basis, backend, cache):
    call = f"coupled_cluster({basis!r}, {RUNS[basis][0]}, {backend!r})"
    code = f"import json; from benchmarks.programs import *; print(json.dumps({call}))"
    environment = os.environ | {"EINFUSE_CACHE_DIR": cache}
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))


def race_pyscf(basis):
    found = {"numpy": [], "pytblis": [], "cold": [], "warm": []}
    for _ in range(RUNS[basis][1]):
        with tempfile.TemporaryDirectory() as cache:
            for name, runs in found.items():
                backend = "einfuse" if name in ("cold", "warm") else name
                runs.append(in_a_new_process(basis, backend, cache))
    if np.ptp([energy for runs in found.values() for energy, _ in runs]) > 1e-9:
        raise SystemExit(f"{basis}: the energies differ")
    seconds = {name: statistics.median(time for _, time in runs) for name, runs in found.items()}
    peer = min(seconds["numpy"], seconds["pytblis"])
    print(f"GCCSD, {basis}: " + ", ".join(f"{name} {time:.2f} s" for name, time in seconds.items()))
    print(f"  {peer / seconds['cold']:.2f}x with a cold cache, {peer / seconds['warm']:.2f}x warm")


def race_dask():
    import dask.array as da

    subscripts, shape = "nij,njk,nlk->nil", (4_000_000, 3, 3)
    a, b = (
        da.random.default_rng(n).random(shape, chunks=(250_000, 3, 3)).persist() for n in (0, 1)
    )

    def run(einsum, **options):
        return einsum(subscripts, a, b, a, **options).persist()

    peers = {f"optimize={way}": partial(run, da.einsum, optimize=way) for way in (False, True)}
    if not da.allclose(run(ef.einsum), run(da.einsum)).compute():
        raise SystemExit("Dask: wrong result")
    mine, theirs = timing.race({"ours": partial(run, ef.einsum)}, peers)
    peer = min(theirs.values())
    print(f"Dask, {subscripts}: dask.array.einsum {peer:.3f} s, ours {mine['ours']:.3f} s")
    print(f"  {peer / mine['ours']:.2f}x")


def main():
    races = {basis: partial(race_pyscf, basis) for basis in RUNS} | {"dask": race_dask}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(races)} (default: all)")
    for name in parser.parse_args().names or races:
        races[name]()


if __name__ == "__main__":
    main()
