"""Reads the docstrings of the standard library, and embeds them with all-MiniLM-L6-v2.

Usage: pipeline.py fetch | tidegate | ray
"""

import ast
import glob
import os
import sys

import numpy as np

MODEL, FILES = "Xenova/all-MiniLM-L6-v2", ("onnx/model.onnx", "tokenizer.json")
FOLDER = os.path.join(sys.prefix, "models", MODEL)
TOKENS, BATCH = 64, 64


def parse(path):
    with open(path, "rb") as file:
        return ast.get_docstring(ast.parse(file.read())) or os.path.basename(path)


class Embed:
    def __init__(self):
        import onnxruntime
        import tokenizers

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.model = onnxruntime.InferenceSession(f"{FOLDER}/{FILES[0]}", options)
        self.tokenizer = tokenizers.Tokenizer.from_file(f"{FOLDER}/{FILES[1]}")

    def __call__(self, texts):
        coded = ([*self.tokenizer.encode(text).ids, *[0] * TOKENS] for text in texts)
        ids = np.array([each[:TOKENS] for each in coded])
        mask = (ids != 0).astype(ids.dtype)
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        states = self.model.run(None, given)[0]
        return (states * mask[:, :, None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)


class EmbedColumn(Embed):
    def __call__(self, batch):
        return {"vector": super().__call__(list(batch["text"]))}


def on_tidegate(paths):
    import tidegate

    tidegate.init(num_cpus=2)
    return list(tidegate.imap(Embed, tidegate.imap(parse, paths), batch_size=BATCH, max_workers=1))


def on_ray(paths):
    import ray

    ray.init(num_cpus=2, include_dashboard=False)
    texts = ray.data.from_items(paths).map(lambda row: {"text": parse(row["item"])})
    pool = ray.data.ActorPoolStrategy(size=1)
    vectors = texts.map_batches(EmbedColumn, batch_size=BATCH, compute=pool)
    return [row["vector"] for row in vectors.iter_rows()]


if __name__ == "__main__" and sys.argv[1] == "fetch":
    from huggingface_hub import hf_hub_download

    for name in FILES:
        hf_hub_download(MODEL, name, local_dir=FOLDER)
elif __name__ == "__main__":
    home = os.path.dirname(os.__file__)
    paths = sorted(glob.glob(f"{home}/*.py") + glob.glob(f"{home}/*/*.py"))
    paths = [path for path in paths if not path.startswith((f"{home}/test/", f"{home}/site-"))]
    vectors = {"tidegate": on_tidegate, "ray": on_ray}[sys.argv[1]](paths)
    print("=>", len(vectors), round(float(np.abs(vectors).mean()), 4))
