"""Long rows of yes and no, as short text for JSON."""

import base64

import numpy as np


def pack(flags: np.ndarray) -> str:
    return f"{len(flags)}:{base64.b64encode(np.packbits(flags).tobytes()).decode()}"


def unpack(text: str) -> np.ndarray:
    count, _, data = text.partition(":")
    return np.unpackbits(np.frombuffer(base64.b64decode(data), np.uint8), count=int(count)).astype(bool)
