"""AutoRound's GGUF file of Granite 4, in the way that its makers recommend for GGUF, for `gguf_quality.py --also`.

python benchmarks/gguf_autoround.py --calibration DIR/MODEL/64-windows/calibration.txt --out FOLDER
    --template DIR/MODEL/BF16.gguf

It needs `pip install auto-round`.
"""

import argparse
from pathlib import Path

import gguf
import torch
from auto_round import AutoRound
from transformers import AutoTokenizer

from prunelab.exports.gguf.stored import TemplateFile

MODEL = "ibm-granite/granite-4.0-350m"
WINDOW, HEAD_SIZE = 512, 64

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--calibration", type=Path, required=True, help="the text that gguf_quality.py has drawn")
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--template", type=Path, required=True, help="the converter's file, for its metadata")
parser.add_argument("--type", default="Q4_K_M")
parser.add_argument("--windows", type=int, default=64)
args = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(MODEL).encode(args.calibration.read_text(encoding="utf-8"))
rows = list(torch.tensor(tokens[: args.windows * WINDOW]).view(-1, 1, WINDOW))
settings = {"iters": 0, "nsamples": len(rows), "seqlen": WINDOW, "batch_size": 1, "enable_torch_compile": False}
peer = AutoRound(MODEL, scheme=f"GGUF:{args.type}", dataset=rows, device_map="cpu", **settings)
peer.quantize_and_save(str(args.out), format=f"gguf:{args.type.lower()}")

# AutoRound 0.16 declares Granite 4's attention layers as Mamba, and does not permute their rows for llama.cpp's
# rotary embedding. So its tensors get the converter's metadata and order, which changes no weight.
template = TemplateFile.read(args.template)
writer = gguf.GGUFWriter(args.out / f"autoround-{args.type}.gguf", template.architecture)
for key, value in template.metadata.items():
    writer.add_key_value(key, *value)
for tensor in gguf.GGUFReader(next(args.out.glob("*/*.gguf"))).tensors:
    data = tensor.data
    if tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
        data = data.reshape(-1, 2, HEAD_SIZE // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
    writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
