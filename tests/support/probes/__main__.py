"""Print the GPU's results for `recorded.json`. Run it in `tests/`."""

import json

from support.probes import PROBES
from support.probes.probe import digest

from vibegemm.kernels.runtime.driver import gpus

results = {name: probe.results(probe.job.launch()) for name, probe in PROBES.items()}
digests = {name: {case: digest(row) for case, row in rows.items()} for name, rows in results.items()}
print(json.dumps({"format": 1, "gpu": gpus()[0].name, "probes": digests}, indent=1))
