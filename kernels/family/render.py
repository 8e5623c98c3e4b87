"""From a configuration to the text of a candidate."""

import json
from functools import cache, lru_cache
from pathlib import Path

import jinja2

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import lay_out
from vibegemm.kernels.family.tidy import tidy
from vibegemm.kernels.specs import Spec


@cache
def templates() -> jinja2.Environment:
    """Every CUDA template, by its path under `kernels/`. The family's own have short names too."""
    here = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([here / "templates", here.parent]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["toml"] = json.dumps
    return environment


@lru_cache(maxsize=512)
def render(config: Config, spec: Spec, architecture: Architecture) -> str:
    """The source of one kernel of the family, specialised so that it holds only what it uses."""
    layout = lay_out(config, spec, architecture)
    if isinstance(layout, str):
        raise InputError(f"This configuration cannot serve {spec.variant_id}: {layout}.")
    extension, product = layout.extension, layout.product
    scheduling = {"batches": product.batched, "band": config.band > 1, "parts": config.splits > 1}
    text = (
        templates()
        .get_template(extension.template or layout.template)
        .render(
            backbone=layout.template,
            config=config,
            layout=layout,
            spec=spec,
            architecture=architecture,
            includes=sorted({each.include for each in spec.dtypes if each.include}),
            preconditions=[
                *(f"{name}.alignment >= 16" for name in layout.aligned),
                *product.preconditions,
                *layout.preconditions,
            ],
            dtype=product.a.dtype,
            operands=layout.operands,
            a=layout.operands[0],
            b=layout.operands[1],
            output=product.output,
            batched=product.batched,
            batch=product.batch,
            m=product.m,
            n=product.n,
            k=product.k,
            scheduling=[name for name, used in scheduling.items() if used],
            **extension.context,
        )
    )
    return tidy(text)
