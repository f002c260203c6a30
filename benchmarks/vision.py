"""The figures of docs/vision.md, for a bundle of SmolVLM. `source` and `answers` write files that `table` adds up."""

import io
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import click
import numpy as np
from PIL import Image
from vision_questions import Subject, subjects

import dsa_edge
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.select import open_gpu
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH
from dsa_edge.evaluate.divergence import Divergence
from dsa_edge.evaluate.tasks import Task
from dsa_edge.ops.step import Row
from dsa_edge.runtime.images import selection
from dsa_edge.runtime.images.encodings import Encodings
from dsa_edge.runtime.images.parts import with_images
from dsa_edge.runtime.images.selection import Weights
from dsa_edge.runtime.options import Options
from dsa_edge.runtime.prompts import Prompts

BRIEFLY, DESCRIBE = " Answer briefly.", "Describe this image."
ANSWER_TOKENS, DESCRIPTION_TOKENS, RUNS = 12, 48, 9
DETAILS, KINDS = ("auto", "low"), ("photographs", "shapes", "reading")
LOW = {"do_image_splitting": False, "size": {"longest_edge": 512}}  # for transformers' processor
METHODS = {
    "relevance": Weights(1, 0, 0),
    "novelty": Weights(0, 1, 0),
    "contrast": Weights(0, 0, 1),
    "relevance+novelty": Weights(0.25, 1, 0),
    "novelty+contrast": Weights(0, 1, 1),
    "shipped": selection.WEIGHTS,
}
shard_option = click.option("--shard", default=(0, 1), type=(int, int), help="Take every Nth image, from the Ith: I N.")


def even_grid(rows: int, columns: int, count: int) -> list[int]:
    """In the order of Bayer's dither matrix, whose first half is a chequerboard."""
    order = np.zeros((1, 1))
    while len(order) < max(rows, columns):
        order = np.block([[4 * order, 4 * order + 2], [4 * order + 3, 4 * order + 1]])
    return sorted(np.argsort(order[:rows, :columns].ravel())[:count].tolist())


def choosing_by(method: str) -> Any:
    if method == "grid":
        return mock.patch.multiple(
            selection,
            choose_tokens=lambda view, _, count: even_grid(*view.embeddings.shape[:2], count),
            choose_tiles=lambda _, __, *sizes: even_grid(*sizes),
        )
    if method == "unmerged":
        return mock.patch.object(selection, "group_tokens", lambda _, kept: list(zip(kept)))
    return mock.patch.object(selection, "WEIGHTS", METHODS[method])


def prompts_of(subject: Subject) -> Iterator[tuple[str, int]]:
    yield from ((question.text + BRIEFLY, ANSWER_TOKENS) for question in subject.questions)
    yield DESCRIBE, DESCRIPTION_TOKENS


class Source:
    """The checkpoint in transformers, behind its own processor."""

    def __init__(self, bundle: Bundle, reference: str | None, dtype: str) -> None:
        import torch
        import transformers

        name, device = reference or bundle.manifest.source.model, "cuda" if torch.cuda.is_available() else "cpu"
        name = str(Path(name).expanduser())
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=getattr(torch, dtype)).to(
            device
        )
        self._processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")

    def inputs(self, image: Image.Image, text: str, detail: str) -> Any:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        prompt, options = (
            self._processor.apply_chat_template(chat, add_generation_prompt=True),
            LOW if detail == "low" else {},
        )
        inputs = self._processor(text=prompt, images=[image], return_tensors="pt", **options)
        return inputs.to(self.model.device, self.model.dtype)

    def answer(self, image: Image.Image, text: str, detail: str, most: int) -> tuple[str, list[int], Any]:
        """Its text, its tokens and their logits."""
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        result = self.model.generate(**self.inputs(image, text, detail), max_new_tokens=most, **options)
        logits = np.concatenate([step.float().numpy(force=True) for step in result.logits])
        tokens = logits.argmax(axis=1).tolist()
        return self._processor.decode(tokens, skip_special_tokens=True), tokens, logits


def forced_logits(
    model: dsa_edge.Model, encodings: Encodings, file: bytes, text: str, detail: str, tokens: list[int]
) -> Any:
    """Ours for the same answer, in each mode."""
    images = model.prompts.prepare(with_images(text, file), Options.of_keywords(image_detail=detail)).images
    while not (prompt := images.settled):
        images.advance(encodings)
    first = model.backend.prefill(prompt.tokens, 0, images=prompt.rows)[None]
    for mode in ("dense", "adaptive"):
        rows = [
            Row(t, at, model.manifest.sparsity(mode), logits=True) for at, t in enumerate(tokens, len(prompt.tokens))
        ]
        yield mode, np.concatenate([first, model.backend.step(rows).logits[:-1]])


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("bundle", type=PATH)
@click.option("-o", "--output", type=click.File("w"), required=True)
@click.option("--reference", help="The source checkpoint, if it has moved.")
@click.option("--detail", "details", multiple=True, default=DETAILS)
@shard_option
def source(bundle: Path, output: Any, reference: str | None, details: Sequence[str], shard: tuple[int, int]) -> None:
    """The source's answers in FP32, and the bundle's KL from it over them."""
    theirs = Source(open_bundle(bundle), reference, "float32")
    with dsa_edge.load(bundle) as model:
        encodings = Encodings(model.backend)
        for subject, detail in product(subjects()[shard[0] :: shard[1]], details):
            image = Image.open(io.BytesIO(subject.file))
            for number, (text, most) in enumerate(prompts_of(subject)):
                answer, tokens, logits = theirs.answer(image, text, detail, most)
                where = {"subject": subject.name, "number": number, "detail": detail}
                if text != DESCRIBE:
                    print(json.dumps(where | {"setting": "the source", "answer": answer}), file=output)
                for mode, ours in forced_logits(model, encodings, subject.file, text, detail, tokens):
                    (total := Divergence()).add(logits, ours, np.array(tokens))
                    over = "descriptions" if text == DESCRIBE else "answers"
                    figures = {"mode": mode, "over": over, "kl": total.kl, "tokens": len(tokens)}
                    print(json.dumps(where | figures), file=output, flush=True)


@main.command()
@click.argument("bundle", type=PATH)
@click.argument("settings", nargs=-1, required=True)
@click.option("-o", "--output", type=click.File("w"), required=True)
@shard_option
def answers(bundle: Path, settings: Sequence[str], output: Any, shard: tuple[int, int]) -> None:
    """A setting is DETAIL/MODE/RATE/METHOD, such as auto/dense/0.5/shipped or low/adaptive/0.25/grid."""
    with dsa_edge.load(bundle) as model:
        for subject, setting in product(subjects()[shard[0] :: shard[1]], settings):
            detail, mode, rate, method = setting.split("/")
            options = {"images": subject.file, "image_detail": detail, "image_rate": float(rate), "mode": mode}
            for number, question in enumerate(subject.questions):
                with choosing_by(method):
                    answer = model.generate(
                        question.text + BRIEFLY, max_tokens=ANSWER_TOKENS, reuse_cache=True, **options
                    )
                where = {"subject": subject.name, "number": number, "detail": detail}
                print(
                    json.dumps(where | {"setting": setting.partition("/")[2], "answer": answer}),
                    file=output,
                    flush=True,
                )


@main.command()
@click.argument("results", type=click.File(), nargs=-1, required=True)
def table(results: Sequence[Any]) -> None:
    """The accuracy of each setting, and the KLs."""
    questions, right, kls = {one.name: one.questions for one in subjects()}, defaultdict(list), defaultdict(list)
    for line in (json.loads(text) for file in results for text in file):
        if "kl" in line:
            kls[line["detail"], line["mode"], line["over"]] += [line["kl"]] * line["tokens"]
            continue
        question = questions[line["subject"]][line["number"]]
        accepted = Task(prompt="?", expected=question.answers).accepts(line["answer"])
        right[line["detail"], line["setting"]].append((question.kind, accepted))

    def share(found: list[tuple[str, bool]], kinds: Sequence[str]) -> str:
        some = [accepted for kind, accepted in found if kind in kinds]
        return f"{np.mean(some):.1%} of {len(some)}" if some else ""

    rows = [(*key, *(share(found, kinds) for kinds in (KINDS, *zip(KINDS)))) for key, found in sorted(right.items())]
    print_table(rows, ("Detail", "Setting", "All", *KINDS))
    rows = [(*key, f"{np.mean(found):.4f}", str(len(found))) for key, found in sorted(kls.items())]
    print_table(rows, ("Detail", "Mode", "Over", "KL", "Tokens"))


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--reference", help="The source checkpoint, if it has moved.")
@shard_option
def bits(bundle: Path, reference: str | None, shard: tuple[int, int]) -> None:
    """What rounding the encoder alone costs the source, over its descriptions at the detail low."""
    import torch

    theirs, cases, rows = Source(open_bundle(bundle), reference, "float32"), [], []
    for subject in subjects()[shard[0] :: shard[1]]:
        image = Image.open(io.BytesIO(subject.file))
        _, tokens, logits = theirs.answer(image, DESCRIBE, "low", DESCRIPTION_TOKENS)
        cases.append((theirs.inputs(image, DESCRIBE, "low"), tokens, logits))
    parts = (*theirs.model.model.vision_model.modules(), *theirs.model.model.connector.modules())
    exact = {part: part.weight.data for part in parts if isinstance(part, torch.nn.Linear)}
    for width, group in ((8, None), (6, 32), (4, 32)):
        for part, weight in exact.items():
            groups = weight.reshape(-1, group or weight.shape[1])
            units = groups.abs().amax(dim=1, keepdim=True).clamp_min(1e-12) / (2 ** (width - 1) - 1)
            part.weight.data = ((groups / units).round() * units).view_as(weight)
        total = Divergence()
        for inputs, tokens, logits in cases:
            forced = torch.cat([inputs.input_ids, inputs.input_ids.new_tensor([tokens[:-1]])], dim=1)
            with torch.inference_mode():
                rounded = theirs.model(forced, pixel_values=inputs.pixel_values, logits_to_keep=len(tokens)).logits
            total.add(logits, rounded[0].numpy(force=True), np.array(tokens))
        rows.append((str(width), f"{group} weights" if group else "output", f"{total.kl:.4f}"))
    print_table(rows, ("Bits", "A scale for each", "KL"))


def fresh_frames(size: tuple[int, int]) -> Iterator[np.ndarray]:
    """The same photograph, with noise, so that nothing is cached."""
    frame, random = np.asarray(Image.open(io.BytesIO(subjects()[0].file)).resize(size)), np.random.default_rng()
    while True:
        yield frame ^ random.integers(4, size=frame.shape, dtype=np.uint8)


def timed(first_token: Callable[[Any], float], frames: Iterator[np.ndarray], runs: int) -> tuple[str, str]:
    """Milliseconds from the pixels, and from the frames that were made of them. The first run is not counted."""
    times = []
    for _, frame in zip(range(runs + 1), frames, strict=False):
        began = time.perf_counter()
        in_the_model = first_token(frame)
        times.append((time.perf_counter() - began, in_the_model))
    whole, part = (f"{1e3 * median(column):,.1f}" for column in zip(*times[1:], strict=True))
    return whole, part


def peer_first_token(theirs: Source, stream: int, frame: np.ndarray) -> float:
    import torch

    with torch.cuda.stream(torch.cuda.ExternalStream(stream)), torch.inference_mode():
        inputs, began = theirs.inputs(Image.fromarray(frame), DESCRIBE, "low"), time.perf_counter()
        int(theirs.model(**inputs, logits_to_keep=1).logits.argmax())
    return time.perf_counter() - began


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--sms", type=int, help="Run on so many SMs, and transformers in FP16 on the same. Without it, the CPU.")
@click.option("--reference", help="The source checkpoint, if it has moved.")
@click.option("--runs", default=RUNS)
def speed(bundle: Path, sms: int | None, reference: str | None, runs: int) -> None:
    """The time to the first token."""
    opened, rows = open_bundle(bundle), []
    if sms:
        theirs, gpu = Source(opened, reference, "float16"), open_gpu(sms)
        rows.append(
            (
                "transformers, 512 x 512, low",
                *timed(partial(peer_first_token, theirs, gpu.stream), fresh_frames((512, 512)), runs),
            )
        )
        backend = CudaBackend(opened.graph, opened.manifest.architecture, 4096, gpu)
        model = dsa_edge.Model(opened, Prompts(opened), opened.manifest.sparsity(), backend)
    else:
        model = dsa_edge.load(bundle, backend="onnxruntime")

    def ours(frame: Any, text: str = DESCRIBE, **options: Any) -> float:
        return model.generate(text, images=frame, max_tokens=1, **options).usage.first_token_s

    cases = {"512 x 512, low": ((512, 512), {"image_detail": "low"}), "640 x 480": ((640, 480), {})}
    for name, (size, options) in cases.items():
        rows.append((name, *timed(partial(ours, **options), fresh_frames(size), runs)))
        ours(frame := next(fresh_frames(size)), **options)
        for reuse in (False, True):
            asked = (f"{number}. What is on the left?" for number in range(runs + 1))
            again = timed(partial(ours, frame, reuse_cache=reuse, **options), asked, runs)
            rows.append((f"{name}, another question{', with reuse_cache' * reuse}", *again))
    rows.append(("640 x 480, at the rate 0.5", *timed(partial(ours, image_rate=0.5), fresh_frames((640, 480)), runs)))
    rows.append(
        (
            "640 x 480, with a tolerance",
            *timed(partial(ours, image_tolerance=4, reuse_cache=True), fresh_frames((640, 480)), runs),
        )
    )
    print_table(rows, (f"On {model.backend.device}", "ms in all", "ms after scaling"))


if __name__ == "__main__":
    main()
