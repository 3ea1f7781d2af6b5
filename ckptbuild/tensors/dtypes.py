"""Element types, named as NumPy and PyTorch name them. All are little-endian."""

from typing import Literal, NamedTuple


class DType(NamedTuple):
    name: str
    size: int
    # "quantised" numbers mean nothing without their scales; an "opaque" tensor is bytes in its format's layout.
    kind: Literal["float", "complex", "int", "bool", "quantised", "opaque"]

    @property
    def floating(self) -> bool:
        """Whether it can be averaged."""
        return self.kind in ("float", "complex")


FLOAT64 = DType("float64", 8, "float")
FLOAT32 = DType("float32", 4, "float")
FLOAT16 = DType("float16", 2, "float")
BFLOAT16 = DType("bfloat16", 2, "float")
UINT8 = DType("uint8", 1, "int")

# The exponent bits, which are all set in a NaN or an infinity.
EXPONENT = {FLOAT64: 0x7FF << 52, FLOAT32: 0xFF << 23, FLOAT16: 0x1F << 10, BFLOAT16: 0xFF << 7}

DTYPES = {
    dtype.name: dtype
    for dtype in (
        FLOAT64,
        FLOAT32,
        FLOAT16,
        BFLOAT16,
        *(DType(f"complex{bits}", bits // 8, "complex") for bits in (32, 64, 128)),
        *(DType(f"{sign}int{bits}", bits // 8, "int") for sign in ("", "u") for bits in (8, 16, 32, 64)),
        DType("bool", 1, "bool"),
        *(DType(f"float8_{form}", 1, "quantised") for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
        *(DType(name, 1, "quantised") for name in ("float4_e2m1fn_x2", "qint8", "quint8", "quint4x2", "quint2x4")),
        DType("qint16", 2, "quantised"),
        DType("quint16", 2, "quantised"),
        DType("qint32", 4, "quantised"),
        DType("string", 1, "opaque"),
        DType("variant", 1, "opaque"),
    )
}


def real(dtype: DType) -> DType:
    """The type of each half of a complex number. Any other type is its own."""
    return DTYPES[f"float{dtype.size * 4}"] if dtype.kind == "complex" else dtype
