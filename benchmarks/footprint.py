"""Measures the time and memory of building an engine and of running a model, at a real model's size."""

import json
import resource
import time
from pathlib import Path

import click

from dsa_edge.backends.select import open_gpu
from dsa_edge.backends.tensorrt.build import build as build_engine
from dsa_edge.bundle.atomic import staged_folder
from dsa_edge.bundle.store import BUNDLE, open_bundle, write_bundle
from dsa_edge.cli.options import PATH
from dsa_edge.evaluate.shapes import SHAPES, random_graph
from dsa_edge.runtime.model import load


def peak_mb(who: int = resource.RUSAGE_SELF) -> float:
    return resource.getrusage(who).ru_maxrss * 1024 / 1e6


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("shape", type=click.Choice(list(SHAPES)))
@click.option("--like", type=PATH, required=True, help="A bundle, to lend its tokenizer and its manifest.")
@click.option("-o", "--output", type=PATH, required=True)
def make(shape: str, like: Path, output: Path) -> None:
    """Write a bundle of random weights. Its quality figures and expected outputs mean nothing."""
    lender = open_bundle(like)
    architecture = SHAPES[shape]
    manifest = lender.manifest.model_copy(update={"architecture": architecture, "stop_tokens": []})
    BUNDLE.check_replaceable(output)
    with staged_folder(output) as folder:
        write_bundle(folder, manifest, random_graph(architecture), lender.text, lender.expected())


@main.command()
@click.argument("bundle", type=PATH)
def build(bundle: Path) -> None:
    """Time `dsa-edge build`, and add the peak memory of its process to that of the builder's."""
    started = time.monotonic()
    engine = build_engine(open_bundle(bundle), open_gpu, 0)
    peak = peak_mb() + peak_mb(resource.RUSAGE_CHILDREN)
    print(json.dumps({"seconds": time.monotonic() - started, "peak_mb": peak, "engine_mb": len(engine.data) / 1e6}))


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--context", default=4096)
def run(bundle: Path, context: int) -> None:
    """Fill the KV cache on the cuda back end, and print the memory in use apart from CUDA's own."""
    from cuda.bindings import driver

    from dsa_edge.backends.driver import call

    before = peak_mb()
    gpu = open_gpu()
    free, total = call(driver.cuMemGetInfo)
    cuda_host = peak_mb() - before
    with load(bundle, backend="cuda", context=context) as model:
        model.generate("1\n" * (context // 2 - 32), raw=True)
        gpu_mb = (free - gpu.free_bytes()) / 1e6
        host_mb = peak_mb() - cuda_host
        report = {
            "host_mb": host_mb,
            "gpu_mb": gpu_mb,
            "total_mb": host_mb + gpu_mb,
            "planned": str(model.backend.footprint),
            "tokens": model.usage.prompt_tokens + len(model.usage.rates),
            "cuda_host_mb": cuda_host,
            "cuda_gpu_mb": (total - free) / 1e6,
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
