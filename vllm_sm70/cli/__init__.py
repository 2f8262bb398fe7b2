"""The `vllm-sm70` command."""

import typer

from vllm_sm70.cli.demo import demo

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)


@app.callback()
def main() -> None:
    """Serve 4-bit models on V100s through stock vLLM."""
