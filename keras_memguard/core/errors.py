"""What kind of error is this? Judged by its words, as its class says little."""

import contextlib
import errno
import re
from collections.abc import Iterator
from typing import Literal

type Kind = Literal["device", "transfer", "host", "size_limit", "maybe"]
OUT_OF_MEMORY = ("device", "transfer", "host")

# These only quote the words that they carry: KeyError("out of memory") is a missing key.
_QUOTING = (AssertionError, AttributeError, FileNotFoundError, LookupError, NameError, TypeError)
_KERAS_WRAPPER = "Exception encountered when calling"
# Stack listings, argument dumps and the names of layers and graph nodes hold the user's own words.
_USERS_TEXT = re.compile(
    r'^\s*File ".*$|Arguments received by (?s:.*)|when calling \S+\.call\(\)|Detected at node \S+'
    r"|\{\{.*?\}\}|\[\[(?i:node).*?\]\]|(?i:layer|name)[ =]['\"].*?['\"]",
    re.MULTILINE,
)
_TENSOR = r"\b(tensors?|proto(buf)?|graphdef|buffer|block|elements?|numel|shape|dim(ension)?s?)\b[^\n]{0,60}"
_MEMORY = r"[^\n]{0,40}(\b(memory|bytes?|buffer|tensor|workspace|request for \d)|\d ?[kmgt]i?b\b)"

# The first rule that matches decides.
_RULES: tuple[tuple[Kind | None, str], ...] = (
    (
        None,
        r"no space left|not enough space|disk (quota|is full|full)|too many open files|quota (exceeded|limit)"
        r"|message larger than max|shared memory|too many resources requested|static tls",
    ),
    ("transfer", r"dst tensor is not initiali[sz]ed"),
    (
        "size_limit",
        rf"{_TENSOR}(larger than|exceed|size of)[^.\n]{{0,30}}\b[24] ?gi?b\b"
        rf"|{_TENSOR}(\bint(32)?[ _]max\b|\b2 ?(\^|\*\*) ?3[12]\b|-[12]\d{{9}}\b)"
        r"|32.?bit.?index|invalid buffer size: \d|work_element_count > 0|too large to be indexed"
        rf"|{_TENSOR}(too large for|overflows?( an?)?) (int32|32.?bit)",
    ),
    (
        "host",
        r"cpuallocator|\bbad_alloc\b|^bad allocation$|unable to allocate [\d.]+ \w+ for an array"
        r"|cannot allocate memory|by allocator (mkl)?cpu|\bmemoryerror\b"
        r"|paging file is too small|out of (host|system|cpu) memory|error_out_of_host_memory"
        r"|can't start new thread",  # Its stack did not fit.
    ),
    (
        "device",
        r"\bout of ((device|gpu|video|cuda) )?memory\b|(status|error)_out_of_(device_)?memory"
        r"|errormemoryallocation|erroroutofmemory|\boom when allocating|attempting to reserve [\d.]+ ?[kmgt]"
        r"|(nvml_success == r|!handles_\.at\(i\)) internal assert failed at \S*cudacachingallocator"
        r"|\b(not enough|insufficient)( (free|device|gpu|video|cuda)){0,2} memory\b"
        rf"|\b(error allocating|(failed to|could not|couldn't|cannot|can't|unable to) allocate)\b{_MEMORY}",
    ),
    (
        "maybe",
        r"status_alloc(ation)?_failed|no algorithm worked|(convolution|cudnn) algorithm"
        r"|(cudnn|cublas|cusolver|cufft|miopen)_(status_)?(internal_error|not_initialized|execution_failed)"
        r"|blas \w+ launch failed|(dnn|blas)( library| support)? initialization failed"
        r"|(create|initialize) (cudnn|cublas|blas|dnn)\b|without (blas|dnn) support|dnn library is not found"
        r"|fail(ed)? to find the dnn|cudnn (\w+ )?launch failure|failed to call (thenrnn|dornn)"
        r"|unable to find an engine|[xy]nnpack operation failed|could not create a primitive(?! desc)"
        r"|device_lost|error_out_of_resources|autotuning failed(?s:.*)no valid config",
    ),
)
_FILE_WORK = r"save|restore|write|summary|tempstate|tfrecord|\bfile\b"


def classify(error: BaseException) -> Kind | None:
    """The kind of memory trouble that `error` reports, or None for any other error.

    A `size_limit` is an index or buffer too wide for its type. A `maybe` is a library that
    fails to start, as cuDNN does when no memory is left, and for other reasons too.

    >>> classify(RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"))
    'device'
    >>> classify(OSError(28, "No space left on device"))
    """
    if not isinstance(error, Exception) or isinstance(error, _QUOTING):
        return None
    text = _USERS_TEXT.sub("", str(error))
    for kind, pattern in _RULES:
        if re.search(pattern, text, re.IGNORECASE):
            return kind
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return "host"
    name = type(error).__name__
    if name == "OutOfMemoryError":
        return "device"
    if name == "ResourceExhaustedError" and not re.search(_FILE_WORK, text, re.IGNORECASE):
        return "device"
    if str(error).startswith(_KERAS_WRAPPER) and error.__context__ is not None:
        return classify(error.__context__)
    return None


def bytes_asked(error: BaseException) -> int:
    """The size of the allocation that XLA says has failed, or 0.

    >>> bytes_asked(RuntimeError("Out of memory while trying to allocate 1.50KiB."))
    1536
    """
    found = re.search(r"trying to allocate (\d+\.?\d*) ?(?:([KMGT])iB|B|bytes)", str(error))
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " ")) if found else 0


@contextlib.contextmanager
def tolerating_faults() -> Iterator[None]:
    """An error that is not about memory ends only this block. If it is a real fault, the real step raises it."""
    try:
        yield
    except Exception as error:
        if classify(error):
            raise


def is_lost_peer(error: BaseException) -> bool:
    """Whether a collective has failed because a process at its other end has gone."""
    return bool(re.search(r"(closed|reset) by peer|remote process exited|broken pipe", str(error), re.IGNORECASE))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` reports a failed device, transfer or host allocation.

    Args:
        error: An exception from TensorFlow, JAX, torch, NumPy or Python.

    Example:

    >>> is_out_of_memory(MemoryError())
    True
    """
    return classify(error) in OUT_OF_MEMORY
