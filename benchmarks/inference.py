"""Time loading and the forward pass of a release-sized transcoder, beside SAELens's stock class."""

import argparse
import tempfile
from pathlib import Path

import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata
from timing import free_memory, hardware, seconds

import sae_lens_transcoders as slt


def write_file(path, args):
    d, d_sae, dtype = args.d_model, args.d_sae, getattr(torch, args.dtype)
    shapes = {"W_enc": (d_sae, d), "b_enc": (d_sae,), "W_dec": (d_sae, d), "b_dec": (d,)}
    weights = {
        name: torch.empty(shape, dtype=dtype).uniform_(-1, 1).div_(d**0.5)
        for name, shape in shapes.items()
    }
    weights["b_enc"] -= 1.6  # with which about 250 in 102,400 pass a ReLU
    torch.save({"model": weights}, path)


def load_stock(path, args, mmap=True):
    weights = torch.load(path, mmap=mmap, map_location=args.device)["model"]
    weights["W_enc"] = weights["W_enc"].T  # a view, which costs nothing and multiplies as fast
    sizes = args.d_model, args.d_sae, args.dtype, "meta", False
    hooks = SAEMetadata(hook_name="blocks.0.mlp.hook_in", hook_name_out="blocks.0.mlp.hook_out")
    settings = {"d_out": args.d_model, "metadata": hooks}
    if args.k:
        cfg = sae_lens.TopKTranscoderConfig(*sizes, k=args.k, **settings)
        transcoder = sae_lens.TopKTranscoder(cfg)
    else:
        transcoder = sae_lens.Transcoder(sae_lens.TranscoderConfig(*sizes, **settings))
    transcoder.load_state_dict(weights, assign=True)
    return transcoder.to(args.device)


def sizes_parser(description):
    flags = argparse.ArgumentParser(description=description)
    for name, default in {"d_model": 2560, "d_sae": 102_400, "k": 250}.items():
        flags.add_argument(f"--{name}", type=int, default=default)
    flags.add_argument("--dtype", default="float32")
    flags.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return flags


@torch.no_grad()
def main():
    args = sizes_parser(__doc__).parse_args()
    device, dtype = args.device, getattr(torch, args.dtype)

    def compare(work, ours, stock, repeats):
        mine, theirs = (seconds(function, device, repeats) for function in (ours, stock))
        print(
            f"{work}: ours {1e3 * mine:.2f} ms, stock {1e3 * theirs:.2f} ms, {theirs / mine:.2f} x"
        )
        free_memory(device)

    print(hardware(device), args.dtype)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "transcoder_layer0.pt")
        write_file(path, args)
        x = torch.randn(4096, args.d_model, device=device, dtype=dtype)
        for mmap in (False, True):
            compare(
                f"load{' with mmap' if mmap else ''}, through the first token",
                lambda m=mmap: slt.load_transcoder(path, device, dtype, k=args.k, mmap=m)(x[:1]),
                lambda m=mmap: load_stock(path, args, m)(x[:1]),
                repeats=3,
            )
        ours, stock = slt.load_transcoder(path, device, dtype, k=args.k), load_stock(path, args)
        for n in (1, 16, 256) if device == "cpu" else (1, 16, 256, 4096):
            repeats = 7 if device == "cpu" else 50
            compare(
                f"forward, {n} tokens", lambda n=n: ours(x[:n]), lambda n=n: stock(x[:n]), repeats
            )


if __name__ == "__main__":
    main()
