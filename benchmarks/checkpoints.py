"""Peak memory and time of `mxcheck inspect` and `compare` on generated checkpoints. Exits 1 from 1 GiB of memory on.

Run it as `python -m benchmarks.checkpoints [GIGABYTES ...]`. It needs 1.5 times the largest size in the temporary
folder. Each file holds one tensor, the worst case for a reader.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import mxref

CHUNK = (1024, 4096)
LIMIT_MIB = 1024
DTYPES = {"uint8": "U8", "bfloat16": "BF16", "float32": "F32", "float8_e4m3fn": "F8_E4M3"}


def write(path: Path, chunks: dict[str, np.ndarray], repeats: int) -> Path:
    """A safetensors file in which each array is its chunk, repeated along the first axis."""
    header, end = {}, 0
    for name, chunk in chunks.items():
        start, end = end, end + chunk.nbytes * repeats
        dtype, shape = DTYPES[chunk.dtype.name], [len(chunk) * repeats, *chunk.shape[1:]]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for chunk in chunks.values():
            file.writelines([chunk.tobytes()] * repeats)
    return path


def measure(command: str, format: str, *paths: Path) -> float:
    process = subprocess.Popen([sys.executable, "-m", "conformance", command, *paths], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise AssertionError(f"{command} exited {process.returncode} on sound files")
    sizes = " and ".join(f"{path.stat().st_size / 1e9:.1f}" for path in paths)
    peak = usage.ru_maxrss / 1024
    print(f"| `{command}` | {format} | {sizes} | {peak:.0f} | {usage.ru_utime + usage.ru_stime:.1f} |", flush=True)
    return peak


def main() -> int:
    x = np.random.default_rng(0).standard_normal(CHUNK, np.float32).astype(ml_dtypes.bfloat16)
    mx, tiled = mxref.quantize(x, "mxfp4"), mxref.quantize(x, "e4m3:128x128:float32")
    formats = {
        "mxfp4": {"w_packed": mxref.pack(mx.codes, "e2m1"), "w_scale": mx.scales},
        "FP8 tiles": {"w": tiled.codes.view(ml_dtypes.float8_e4m3fn), "w_scale_inv": tiled.scales},
    }
    print("| Command | Format | Files, GB | Peak resident memory, MiB | CPU seconds |\n|---|---|---|---|---|")
    peaks = []
    sizes = [float(argument) * 1e9 for argument in sys.argv[1:] or (0.1, 1)]
    for (format, packed), size in itertools.product(formats.items(), sizes):
        with tempfile.TemporaryDirectory() as name:
            quantized, original = Path(name, "quantized"), Path(name, "original")
            repeats = round(size / sum(chunk.nbytes for chunk in packed.values()))
            peaks.append(measure("inspect", format, write(quantized, packed, repeats)))
            repeats = round(size / x.nbytes)
            files = write(original, {"w": x}, repeats), write(quantized, packed, repeats)
            peaks.append(measure("compare", format, *files))
    return int(max(peaks) >= LIMIT_MIB)


if __name__ == "__main__":
    sys.exit(main())
