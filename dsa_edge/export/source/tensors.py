"""A checkpoint's tensors by name, read one at a time, with its adapter merged into each."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from dsa_edge.checkpoint_weights import AGAIN, UNUSED_SUFFIX, tensor_holders
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export import device
from dsa_edge.hub import BRING_THE_ORIGINAL, nested_adapters, text_name
from dsa_edge.lora.config import HOW_TO_MERGE, WEIGHTS_FILE
from dsa_edge.lora.merge import EMBEDDING, HEAD, Adapter


class TensorReader:
    """It remembers what was asked for, so that no tensor is left out silently."""

    def __init__(self, folder: Path, adapter: Adapter | None, multimodal: bool) -> None:
        self._folder, self._adapter, self._holders = folder, adapter, tensor_holders(folder)
        names = ((text_name(stored) if multimodal else stored, stored) for stored in self._holders)
        self._stored, self._seen = {name: stored for name, stored in names if name}, set[str]()
        if adapted := [name for name in self._stored if ".lora_" in name or ".base_layer." in name]:
            raise DsaEdgeError(f"The checkpoint has the tensor {adapted[0]}, of a LoRA adapter. {HOW_TO_MERGE}")
        if packed := [name for name in self._stored if name.endswith(".qweight")]:
            raise DsaEdgeError(f"The checkpoint has the tensor {packed[0]}, of GPTQ or AWQ. {BRING_THE_ORIGINAL}")

    def files_left_out(self) -> list[str]:
        """Mistral's releases hold the same weights a second time, as consolidated.safetensors."""
        known = {*self._holders.values(), *self._folder.glob("consolidated*"), self._folder / WEIGHTS_FILE}
        others = set(self._folder.glob("*.safetensors")) - known
        return [*sorted(path.name for path in others), *nested_adapters(self._folder)]

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The tensor in FP32, in memory of its own."""
        tensor = self._adapter.merge(name, self._read) if self._adapter else self._read(name)
        self._seen.add(name)  # also where the adapter has replaced it
        if tensor.shape != shape:
            advice = "Check that the adapter belongs to this base." if self._adapter else AGAIN
            raise DsaEdgeError(f"{name} is {list(tensor.shape)}, but config.json implies {list(shape)}. {advice}")
        return tensor.to(device.current())

    def check_all_taken(self, tied: bool) -> None:
        head, embedding = f"{HEAD}.weight", f"{EMBEDDING}.weight"
        if tied and head in self._stored and not self._read(head).equal(self._read(embedding)):
            raise DsaEdgeError(f"{head} differs from the embedding. Set tie_word_embeddings to false.")
        if unused := [n for n in self._stored if n not in self._seen and not n.endswith(UNUSED_SUFFIX)]:
            raise DsaEdgeError(
                f"The checkpoint has the tensor {unused[0]}, for which its config.json has no place. "
                "Use a plain checkpoint."
            )
        if self._adapter:
            self._adapter.check_all_merged()

    def _read(self, name: str) -> Tensor:
        if name not in self._stored:
            raise DsaEdgeError(f"The checkpoint lacks the tensor {name}. {AGAIN}")
        # Through a mapped file, torch would turn a Ctrl-C during the read into a ValueError.
        with safe_open(self._holders[self._stored[name]], "pt", backend="pread") as file:
            tensor: Tensor = file.get_tensor(self._stored[name])
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise DsaEdgeError(f"{name} is {tensor.dtype}. Use an FP32, FP16 or BF16 checkpoint.")
        tensor = tensor.to("cpu" if self._adapter else device.current(), torch.float32, copy=True)
        if name not in self._seen and not tensor.sum().isfinite():
            raise DsaEdgeError(f"{name} holds NaN or infinite values. {AGAIN}")
        self._seen.add(name)
        return tensor
