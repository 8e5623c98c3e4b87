"""`vibegemm tune`."""

import click

from vibegemm.server.commands import _tuning


@click.command()
@click.argument("spec", default="gemm")
@click.option("--dtype", help="fp16 or bf16.  [default: the spec's]")
@_tuning.options
def command(spec: str, dtype: str | None, shapes: tuple[str, ...], candidates: int, as_json: bool) -> None:
    """Find the fastest kernel of SPEC, an id or a JSON file, at each shape, and have the ops use it."""
    from vibegemm.kernels.errors import InputError
    from vibegemm.kernels.specs import parse_shape
    from vibegemm.sandbox.judge import judge
    from vibegemm.tools.settings import read_spec
    from vibegemm.tools.tuning import tune

    chosen = read_spec(spec, dtype)
    parsed = [parse_shape(chosen, text) for text in shapes] or chosen.shapes
    if not parsed:
        raise InputError(f"{chosen.variant_id} has no shapes of its own. Give one with --shape.")
    _tuning.show(tune(judge(), chosen, parsed, candidates), as_json)
