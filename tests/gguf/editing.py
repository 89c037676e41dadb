"""Changed copies of a GGUF file, read and written by the gguf package, so that our reader is not its own witness."""

import copy
from dataclasses import dataclass
from functools import cache

import gguf
import numpy as np

from tests.support.tiny_models import tiny_model

Kind = gguf.GGUFValueType


@dataclass
class Editable:
    keys: dict  # name: (value, type[, item type])
    tensors: dict  # name: (array, with rows of bytes unless it is of floats; ggml type)

    @property
    def architecture(self):
        return self.keys["general.architecture"][0]

    def set(self, key, value, *kinds):
        """`key` may start with "{arch}". Its type stays as it is unless one is given."""
        key = key.format(arch=self.architecture)
        self.keys[key] = (value, *(kinds or self.keys[key][1:]))
        return self

    def drop(self, *names):
        for name in names:
            name = name.format(arch=self.architecture)
            del (self.keys if name in self.keys else self.tensors)[name]
        return self

    def add(self, name, *shape):
        self.tensors[name] = np.zeros(shape, np.float32), gguf.GGMLQuantizationType.F32
        return self

    def keep(self, is_kept):
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if is_kept(name)}
        return self

    def prune(self, num_experts):
        """Keep the first experts of each layer, and their rows of its router."""
        for name, (data, kind) in self.tensors.items():
            if name.endswith(("_exps.weight", "ffn_gate_inp.weight")):
                self.tensors[name] = data[:num_experts], kind
        return self.set("{arch}.expert_count", num_experts)

    def write(self, path, alignment=None, **splitting):
        writer = gguf.GGUFWriter(path, self.architecture, **splitting)
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, (value, *kinds) in self.keys.items():
            if key != "general.architecture":
                writer.add_key_value(key, value, *kinds)
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def write_shards(self, folder, stem="m", max_tensors=20, **options):
        folder.mkdir(parents=True, exist_ok=True)
        self.write(folder / f"{stem}.gguf", split_max_tensors=max_tensors, **options)
        return sorted(folder.glob(f"{stem}-0*.gguf"))


@cache
def _read(path):
    reader = gguf.GGUFReader(path)
    keys = {name: (field.contents(), *field.types) for name, field in reader.fields.items() if name[:5] != "GGUF."}
    return Editable(keys, {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors})


def editable(architecture, path=None):
    original = _read(path or tiny_model(architecture).gguf)
    return Editable(copy.deepcopy(original.keys), dict(original.tensors))


def companion(architecture, **keys):
    """A small file of another kind, as repositories keep beside a model."""
    texts = {"general.architecture": architecture} | {f"general.{key}": value for key, value in keys.items()}
    return Editable({key: (value, Kind.STRING) for key, value in texts.items()}, {}).add("blk.0.attn_q.weight", 4, 4)
