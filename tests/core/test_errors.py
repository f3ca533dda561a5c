"""Which errors count as memory trouble. The messages are written after those of the frameworks."""

import keras
import numpy as np
import pytest

from keras_memguard import is_out_of_memory
from keras_memguard.core.errors import classify

pytestmark = pytest.mark.once
ResourceExhaustedError = type("ResourceExhaustedError", (Exception,), {})

MESSAGES = {
    "device": [
        "OOM when allocating tensor with shape[8,512] and type half on /device:GPU:0 by allocator GPU_0_bfc",
        "failed to allocate memory [Op:Mul]",
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 123456 bytes.",
        "INTERNAL: Error dispatching computation: Out of memory allocating 1024 bytes.",
        "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 4.00 GiB total capacity)",
        "MPS backend out of memory (MPS allocated: 8.1 GB, max allowed: 9.07 GB)",
        "cuMemAlloc failed: CUDA_ERROR_OUT_OF_MEMORY",
        "Error allocating 4096 bytes of device memory (CNMEM_STATUS_OUT_OF_MEMORY).",
        "Failed to determine best cudnn convolution algorithm: Out of memory while trying to allocate 9 bytes",
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":9, please report a bug',
        '!handles_.at(i) INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":9, please report a bug',
        "RESOURCE_EXHAUSTED: Error loading program: Attempting to reserve 900.5M at the bottom of memory.",
    ],
    "transfer": ["Failed copying input tensor to GPU:0 in order to run Cast: Dst tensor is not initialized."],
    "host": [
        "OOM when allocating tensor with shape[9,9] and type float on /device:CPU:0 by allocator mklcpu",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 99 bytes.",
        "std::bad_alloc",
        "can't start new thread",
    ],
    "size_limit": [
        "Cannot create a tensor proto whose content is larger than 2GB.",
        "Message tensorflow.GraphDef exceeds maximum protobuf size of 2GB",
        "input tensor must fit into 32-bit index math",
        "Invalid value in tensor used for shape: -2100000000",
        "Invalid buffer size: 12.00 GB",
        "nonzero is not supported for tensors with more than INT_MAX elements",
    ],
    "maybe": [
        "Failed to get convolution algorithm. This is probably because cuDNN failed to initialize",
        "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
        "CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Blas xGEMV launch failed",
        "Autotuning failed for HLO: %fusion = f32[8,8] fusion(a, b)\nwith error: NOT_FOUND: No valid config found!",
    ],
    None: [
        "checkpoint.tmp; No space left on device",
        "data/9.tfrecord; Too many open files",
        "RESOURCE_EXHAUSTED: Received message larger than max (9 vs. 4)",
        "RESOURCE_EXHAUSTED: Shared memory size limit exceeded",
        "libgomp.so.1: cannot allocate memory in static TLS block",
        "CUDA error: an illegal memory access was encountered",
        'Detected at node\n  File "/home/a/out of memory/oom.py", line 3\nIncompatible shapes: [2] vs. [3]',
        'ptr != nullptr INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":9',
        "There is no room in the zoom layer",
        "keypoint_max must be below 17",
        "The shape of keypoint_max is wrong",
        "Labels must be below 2**31",
        "The recording exceeds 2 GB",
        "The loss caused an int32 overflow",
        "Cannot allocate 3 samples to 5 folds",
        "Error allocating patients to arms",
        "Bad allocation of samples to folds",
        "Unknown word: oom",
        "Index 9 is out of replay memory",
        "Not enough samples in memory",
        "Detected at node model/out_of_memory/int32_max defined at: bad index [[{{node net/bad_alloc/Gather}}]]",
        "Input 0 of layer 'out of memory' is incompatible with the layer",
    ],
}


@pytest.mark.parametrize("kind", MESSAGES)
def test_messages(kind):
    for message in MESSAGES[kind]:
        assert classify(RuntimeError(message)) == kind, message
        assert is_out_of_memory(RuntimeError(message)) == (kind in ("device", "transfer", "host"))


def test_classes():
    assert is_out_of_memory(MemoryError())
    assert is_out_of_memory(OSError(12, "Nicht genügend Hauptspeicher"))
    assert is_out_of_memory(ResourceExhaustedError("Graph execution error"))
    assert not is_out_of_memory(ResourceExhaustedError("model.tempstate1 [Op:SaveV2]"))
    assert not is_out_of_memory(KeyError("out of memory"))
    assert not is_out_of_memory(KeyboardInterrupt())


def test_an_error_that_keras_has_rebuilt():
    layer = keras.layers.Lambda(lambda x: np.ones(2**60, "uint8"), output_shape=(1,))
    with pytest.raises(Exception, match="Exception encountered") as caught:
        layer(np.ones((1, 1)))
    assert is_out_of_memory(caught.value)


def test_an_error_raised_while_handling_one_is_its_own():
    error = ValueError("no plan B")
    error.__context__ = MemoryError()
    assert not is_out_of_memory(error)
