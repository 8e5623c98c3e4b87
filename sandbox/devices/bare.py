"""A program that makes one launch and runs no other kernel, for a sanitizer or a profiler to watch."""

import pickle
import sys
from pathlib import Path

import numpy as np

from vibegemm.kernels.runtime.driver import api, checked
from vibegemm.kernels.runtime.launch import Launcher, Module


def main() -> None:
    index, binary, plan, sizes, patterns, scalars = pickle.loads(Path(sys.argv[1]).read_bytes())
    driver = api()
    checked(
        driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index)))))
    )
    addresses = {name: int(checked(driver.cuMemAlloc(max(size, 1)))) for name, size in sizes.items()}
    for name, size in sizes.items():
        if name in patterns:
            checked(driver.cuMemcpyHtoD(addresses[name], np.resize(patterns[name], size), size))
        else:
            checked(driver.cuMemsetD8(addresses[name], 0, size))
    Launcher(Module(binary), plan)(addresses, 0, scalars)
    driver.cuCtxSynchronize()


if __name__ == "__main__":
    main()
