"""How much of a card is left for weights and cache: see docs/memory.md."""

GIB = 1 << 30
SMALL_CARD_BYTES = 20 * GIB
"""A card with less gets tighter defaults."""
HEADROOM_BYTES = 768 << 20
"""What the cache leaves free beside the activations, for kernels that are loaded late and the gaps
in torch's allocator. On vLLM 0.19.1 the CUDA graphs go there too."""

USABLE = 0.9
"""The part of a card that an estimate counts on, before anything loads. Each release of vLLM has
its `WORKING_BYTES` to take off that."""
