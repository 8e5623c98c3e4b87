"""The layout of an export: a banner, the candidate as it was checked, its launcher, and a manifest."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ValidationError

from vibegemm.kernels.architectures import Architecture, parse_architecture
from vibegemm.kernels.candidate.header import explain, normalise
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.specs import Spec

_TITLE = "// Exported by VibeGEMM: "
_BANNER = re.compile(rf"\A{_TITLE}.*\n(?://.*\n)*\n")
_HOST_PART = "\n#ifndef __CUDACC_RTC__  // The launcher, generated from the launch header.\n"
_MANIFEST = "\n// vibegemm manifest: "


class _Manifest(BaseModel):
    format: Literal[1]
    architecture: str
    shapes: tuple[dict[str, int], ...]
    config: Config | None
    spec: Spec


@dataclass(frozen=True)
class Export:
    spec: Spec
    architecture: Architecture
    shapes: tuple[dict[str, int], ...]
    """All that a header without preconditions claims."""
    config: Config | None
    source: str

    @property
    def build_command(self) -> str:
        number = self.architecture.name.removeprefix("sm")
        return (
            f"nvcc -std=c++17 -O3 --expt-relaxed-constexpr -gencode arch=compute_{number},code=sm_{number} -c"
        )

    def text(self, claims: Sequence[str], launcher: str) -> str:
        """The whole file. `claims` are sentences on what is known of the kernel."""
        paragraphs = [*claims, f"Build: {self.build_command} FILE.cu", "The C++ launcher is at the end."]
        banner = "".join(f"// {line}\n" for each in paragraphs for line in textwrap.wrap(each, 107))
        manifest = _Manifest(
            format=1,
            architecture=self.architecture.name,
            shapes=self.shapes,
            config=self.config,
            spec=self.spec,
        )
        return (
            f"{_TITLE}{self.spec.variant_id} for {self.architecture.name}.\n//\n{banner}\n{self.source}"
            f"{_HOST_PART}{launcher}#endif\n{_MANIFEST}{manifest.model_dump_json(exclude_defaults=True)}\n"
        )


def read_export(text: str) -> Export | None:
    """What an exported file holds, with any edits to its kernel. None for any other source."""
    body, marked, written = normalise(text).rpartition(_MANIFEST)
    if not marked:
        return None
    try:
        manifest = _Manifest.model_validate_json(written.partition("\n")[0])
    except ValidationError as error:
        raise InputError(
            f"The export's manifest is wrong. {explain(error)} Export the kernel again."
        ) from None
    source = _BANNER.sub("", body).rsplit(_HOST_PART, 1)[0]
    return Export(
        manifest.spec, parse_architecture(manifest.architecture), manifest.shapes, manifest.config, source
    )
