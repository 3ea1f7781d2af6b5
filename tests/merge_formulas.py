"""Each merge as plain NumPy, on flat float64 arrays."""

import itertools
import math

import numpy as np
import xxhash


def total(arrays):
    result = arrays[0]
    for array in arrays[1:]:
        result = result + array
    return result


def dot(x, y, span=1 << 18):
    """In the documented order: within groups of 128 rows of 16, over the groups, over the columns, over the spans."""
    result = 0.0
    for start in range(0, len(x), span):
        products = x[start : start + span] * y[start : start + span]
        bulk = len(products) // 16 * 16
        rows = products[:bulk].reshape(-1, 16)
        columns = total([np.zeros(16), *(total(rows[row : row + 128]) for row in range(0, len(rows), 128))])
        result += total(columns) + total([0.0, *products[bulk:]])
    return result


def cosine(x, y, span=1 << 18):
    lengths = math.sqrt(dot(x, x, span)) * math.sqrt(dot(y, y, span))
    return max(-1, min(1, dot(x, y, span) / lengths)) if lengths else 0.0


def largest(d, density):
    sizes = np.abs(d.astype(np.float32))
    return np.where(sizes >= np.sort(sizes)[-max(1, math.floor(density * len(d)))], d, 0.0)


def drawn(d, density, seed, place, name):
    key = xxhash.xxh3_64_intdigest(f"{seed} {place} 0 {name}".encode())
    x = (np.arange(len(d), dtype=np.uint32) ^ np.uint32(key % 2**32)) * np.uint32(0x9E3779B1)
    x = ((x ^ x >> 16) + np.uint32(key >> 32)) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return np.where((x >> 1) / 2**31 < density, d / density, 0.0)


def slerp(xs, t=0.5):
    c, parts = cosine(*xs), (1 - t, t)
    if abs(c) <= 0.9995:
        parts = [float(np.float32(math.sin(part * math.acos(c)) / math.sin(math.acos(c)))) for part in parts]
    return parts[0] * xs[0] + parts[1] * xs[1]


def model_stock(b, xs):
    n, span = len(xs), (1 << 18) >> (len(xs) // 8).bit_length()
    cosines = [cosine(x - b, y - b, span) for x, y in itertools.combinations(xs, 2)]
    c = math.fsum(cosines) / len(cosines)
    t = n * c / (1 + (n - 1) * c) if abs(1 + (n - 1) * c) >= 1e-6 else 0.0
    return total([(1 - t) * b, *(t / n * x for x in xs)])


def merge(name, b, xs, method, weights=None, scale=1, normalize=None, density=1, seed=0, t=0.5):
    if method in ("slerp", "model_stock"):
        return slerp(xs, t) if method == "slerp" else model_stock(b, xs)
    weights, ds = weights or [1] * len(xs), [x - b for x in xs]
    pairs = list(zip(ds, np.broadcast_to(density, len(xs)), strict=True))
    if method == "ties":
        ds = [largest(d, own) for d, own in pairs]
    elif method.startswith("dare"):
        ds = [drawn(d, own, seed, place, name) for place, (d, own) in enumerate(pairs)]
    terms, divisor = [w * d for w, d in zip(weights, ds, strict=True)], math.fsum(weights)
    if method.endswith("ties"):
        sign = np.where(total(terms) >= 0, 1, -1)
        divisor = total([w * (np.sign(term) == sign) for w, term in zip(weights, terms, strict=True)])
        terms, divisor = [term * (np.sign(term) == sign) for term in terms], np.where(divisor == 0, 1, divisor)
    return b + scale * (total(terms) / (divisor if (method == "ties" if normalize is None else normalize) else 1))
