"""Translates a traced JAX program to ONNX. It knows primitives, and nothing of networks or algorithms."""

from offrl.data.errors import OffrlError

try:
    import onnx  # noqa: F401
    import onnxruntime  # noqa: F401
except ImportError:
    raise OffrlError(
        "ONNX export needs the extra onnx; run: pip install onnx onnxruntime. Or choose the format stablehlo."
    ) from None
