"""The one error that stands for input which we will not serve."""


class Refusal(ValueError):
    """Its message is one line: where, what is wrong, and what to do."""


SUPPORTED = (
    "vllm-sm70 serves 4-bit and 8-bit integer weights with fp16 activations, "
    "as compressed-tensors (pack-quantized), AWQ (gemm) or GPTQ."
)
DOWNLOAD_AGAIN = "Download the checkpoint again."
