"""Measures a SmolVLM bundle's accuracy and its first token. `table` adds up what `source` and `answers` wrote."""

import io
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, product
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
from PIL import Image
from vision_questions import Subject, subjects

import dsa_edge
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.running import prefill
from dsa_edge.backends.select import open_gpu
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH
from dsa_edge.evaluate.divergence import Divergence
from dsa_edge.evaluate.tasks import Task
from dsa_edge.ops.step import Span
from dsa_edge.runtime.images.parts import with_images
from dsa_edge.runtime.images.prompt import Encodings
from dsa_edge.runtime.options import Options
from dsa_edge.runtime.prompts import Prompts

BRIEFLY = " Answer briefly."
DESCRIBE = "Describe this image."
ANSWER_TOKENS = 12
DESCRIPTION_TOKENS = 48
KINDS = ("photographs", "shapes", "reading")
LOW = {"do_image_splitting": False, "size": {"longest_edge": 512}}  # for transformers' processor

shard_option = click.option("--shard", default=(0, 1), type=(int, int), help="Take every Nth image, from the Ith: I N.")
reference_option = click.option("--reference", help="The source checkpoint, if it has moved.")


def prompts_of(subject: Subject) -> Iterator[tuple[str, int]]:
    yield from ((question.text + BRIEFLY, ANSWER_TOKENS) for question in subject.questions)
    yield DESCRIBE, DESCRIPTION_TOKENS


class Source:
    """The checkpoint in transformers, behind its own processor."""

    def __init__(self, bundle: Bundle, reference: str | None, dtype: str) -> None:
        import torch
        import transformers

        name = str(Path(reference or bundle.manifest.source.model).expanduser())
        model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=getattr(torch, dtype))
        self.model = model.to("cuda" if torch.cuda.is_available() else "cpu")
        self._processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")

    def inputs(self, image: Image.Image, text: str, detail: str) -> Any:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        prompt = self._processor.apply_chat_template(chat, add_generation_prompt=True)
        options = LOW if detail == "low" else {}
        inputs = self._processor(text=prompt, images=[image], return_tensors="pt", **options)
        return inputs.to(self.model.device, self.model.dtype)

    def answer(self, image: Image.Image, text: str, detail: str, most: int) -> tuple[str, list[int], Any]:
        """Answers greedily, and returns the text, its tokens and their logits."""
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        result = self.model.generate(**self.inputs(image, text, detail), max_new_tokens=most, **options)
        logits = np.concatenate([step.float().numpy(force=True) for step in result.logits])
        tokens = logits.argmax(axis=1).tolist()
        return self._processor.decode(tokens, skip_special_tokens=True), tokens, logits


def forced_logits(
    model: dsa_edge.Model, encodings: Encodings, file: bytes, text: str, detail: str, tokens: list[int]
) -> Any:
    """Yields each mode with the bundle's logits for `tokens` as the answer."""
    images = model.prompts.prepare(with_images(text, file), Options.of_keywords(image_detail=detail)).images
    while not images.settled:
        images.advance(encodings)
    prompt = images.settled
    first = prefill(model.backend, prompt.tokens, 0, images=prompt.rows)[None]
    for mode in ("dense", "adaptive"):
        prefill(model.backend, prompt.tokens, len(prompt.tokens) - 1, images=prompt.rows)
        rows = [Span(tokens, len(prompt.tokens), model.manifest.sparsity(mode), logits=range(len(tokens)))]
        yield mode, np.concatenate([first, model.backend.step(rows).logits[:-1]])


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("bundle", type=PATH)
@click.option("-o", "--output", type=click.File("w"), required=True)
@reference_option
@click.option("--detail", "details", multiple=True, default=["auto", "low"])
@shard_option
def source(bundle: Path, output: Any, reference: str | None, details: Sequence[str], shard: tuple[int, int]) -> None:
    """Write the source's answers in FP32, and the bundle's KL from the source over them."""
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
                    total = Divergence()
                    total.add(logits, ours, np.array(tokens))
                    over = "descriptions" if text == DESCRIBE else "answers"
                    figures = {"mode": mode, "over": over, "kl": total.kl, "tokens": len(tokens)}
                    print(json.dumps(where | figures), file=output, flush=True)


@main.command()
@click.argument("bundle", type=PATH)
@click.argument("settings", nargs=-1, required=True)
@click.option("-o", "--output", type=click.File("w"), required=True)
@shard_option
def answers(bundle: Path, settings: Sequence[str], output: Any, shard: tuple[int, int]) -> None:
    """Write the bundle's answers. A setting is DETAIL/MODE/IMAGE_RATE, such as auto/dense/0.5."""
    with dsa_edge.load(bundle) as model:
        for subject, setting in product(subjects()[shard[0] :: shard[1]], settings):
            detail, mode, rate = setting.split("/")
            options = {"images": subject.file, "image_detail": detail, "image_rate": float(rate), "mode": mode}
            for number, question in enumerate(subject.questions):
                answer = model.generate(question.text + BRIEFLY, max_tokens=ANSWER_TOKENS, reuse_cache=True, **options)
                where = {"subject": subject.name, "number": number, "detail": detail}
                print(json.dumps(where | {"setting": f"{mode}/{rate}", "answer": answer}), file=output, flush=True)


@main.command()
@click.argument("results", type=click.File(), nargs=-1, required=True)
def table(results: Sequence[Any]) -> None:
    """Print the accuracy of each setting, and the KLs."""
    questions = {subject.name: subject.questions for subject in subjects()}
    right = defaultdict(list)
    kls = defaultdict(list)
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

    rows = []
    for key, found in sorted(right.items()):
        by_kind = [share(found, [kind]) for kind in KINDS]
        rows.append((*key, share(found, KINDS), *by_kind))
    print_table(rows, ("Detail", "Setting", "All", *KINDS))
    rows = [(*key, f"{np.mean(found):.4f}", str(len(found))) for key, found in sorted(kls.items())]
    print_table(rows, ("Detail", "Mode", "Over", "KL", "Tokens"))


def fresh_frames(size: tuple[int, int]) -> Iterator[np.ndarray]:
    """Yields one photograph with new noise each time, so that nothing is cached."""
    frame = np.asarray(Image.open(io.BytesIO(subjects()[0].file)).resize(size))
    random = np.random.default_rng()
    while True:
        yield frame ^ random.integers(4, size=frame.shape, dtype=np.uint8)


def timed(first_token_s: Callable[[Any], float], inputs: Iterator[Any], runs: int) -> tuple[str, str]:
    """Returns the median milliseconds of a whole call, and of the part that it reports. A first run warms up."""
    first_token_s(next(inputs))
    whole = []
    in_the_model = []
    for given in islice(inputs, runs):
        began = time.perf_counter()
        in_the_model.append(first_token_s(given))
        whole.append(time.perf_counter() - began)
    return f"{1e3 * median(whole):,.1f}", f"{1e3 * median(in_the_model):,.1f}"


def peer_first_token(theirs: Source, stream: int, frame: np.ndarray) -> float:
    import torch

    with torch.cuda.stream(torch.cuda.ExternalStream(stream)), torch.inference_mode():
        inputs = theirs.inputs(Image.fromarray(frame), DESCRIBE, "low")
        began = time.perf_counter()
        int(theirs.model(**inputs, logits_to_keep=1).logits.argmax())
    return time.perf_counter() - began


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--sms", type=int, help="Run on so many SMs, and transformers in FP16 on the same. Without it, the CPU.")
@reference_option
@click.option("--runs", default=9)
def speed(bundle: Path, sms: int | None, reference: str | None, runs: int) -> None:
    """Time the first token, from an array of pixels."""
    opened = open_bundle(bundle)
    rows = []
    if sms:
        theirs = Source(opened, reference, "float16")
        gpu = open_gpu(sms)
        times = timed(partial(peer_first_token, theirs, gpu.stream), fresh_frames((512, 512)), runs)
        rows.append(("transformers, 512 x 512, low", *times))
        backend = CudaBackend(opened.graph, 4096, gpu)
        model = dsa_edge.Model(opened, Prompts(opened), opened.manifest.sparsity(), backend)
    else:
        model = dsa_edge.load(bundle, backend="onnxruntime")

    def ours(frame: Any, text: str = DESCRIBE, **options: Any) -> float:
        return model.generate(text, images=frame, max_tokens=1, **options).usage.first_token_s

    cases = {
        "512 x 512, low": ((512, 512), {"image_detail": "low"}),
        "640 x 480": ((640, 480), {}),
        "640 x 480, at the image rate 0.5": ((640, 480), {"image_rate": 0.5}),
        "640 x 480, with a tolerance": ((640, 480), {"image_tolerance": 4, "reuse_cache": True}),
    }
    for name, (size, options) in cases.items():
        rows.append((name, *timed(partial(ours, **options), fresh_frames(size), runs)))
    frame = next(fresh_frames((640, 480)))
    questions = (f"{number}. What is on the left?" for number in range(runs + 1))
    rows.append(("640 x 480, another question", *timed(partial(ours, frame, reuse_cache=True), questions, runs)))
    print_table(rows, (f"On {model.backend.device}", "ms in all", "ms after scaling"))


if __name__ == "__main__":
    main()
