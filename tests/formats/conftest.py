"""vLLM chooses its platform once, when first imported, and these tests are collected first."""

import tests.plugin.conftest  # noqa: F401
