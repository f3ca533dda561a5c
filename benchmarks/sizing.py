"""From batch size 512 to one that fits, under a real cap: `safe_fit` against a catch-and-halve loop.

python benchmarks/sizing.py
"""

import os
import time
from types import SimpleNamespace

os.environ.update(KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")
os.environ.update(TF_CPU_ALLOCATOR_USE_BFC="true", TF_CPU_BFC_MEM_LIMIT_IN_MB="120")

import numpy as np
from contenders import catch_and_halve, safe
from keras import layers
from workloads import stack

from keras_memguard import release_memory

model = stack(
    (256, 4), lambda: [layers.Dense(1024, "relu"), layers.Dense(4, "tanh"), layers.GlobalAveragePooling1D()]
)
data = {"x": np.ones((512, 256, 4), "float32"), "y": np.ones(512), "batch_size": 512, "verbose": 0}
work, seconds = SimpleNamespace(method="fit", arguments=data.copy), []
for contender in (safe, catch_and_halve):
    call, start = contender(work, model()), time.perf_counter()
    result = call()
    seconds.append(time.perf_counter() - start)
    print(
        f"{contender.__name__}: batch size {result if contender is catch_and_halve else result.memguard.batch_size}"
    )
    del call, result
    release_memory()
print(f"{seconds[0]:.1f} s against {seconds[1]:.1f} s: {seconds[1] / seconds[0]:.1f}x")
