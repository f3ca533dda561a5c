"""What kind of error is this? Judged by its words, as its class says little."""

import errno
import re
from typing import Literal

Kind = Literal["device", "transfer", "host", "size_limit", "maybe"]
OUT_OF_MEMORY = ("device", "transfer", "host")

# These only quote the words that they carry: KeyError("out of memory") is a missing key.
_QUOTING = (AssertionError, AttributeError, FileNotFoundError, LookupError, NameError, TypeError)
_KERAS_WRAPPER = "Exception encountered when calling"
# Stack listings and argument dumps hold the user's own names.
_USERS_TEXT = re.compile(r'^\s*File ".*$|Arguments received by (?s:.*)', re.MULTILINE)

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
        r"(larger than|exceeds?|exceeded|maximum \w+ size of)[^.\n]{0,30}\b[24] ?gi?b\b"
        r"|int(32)?[ _]max|2 ?(\^|\*\*) ?3[12]\b|32.?bit.?index|invalid buffer size"
        r"|(shape|dimension|elements?|count)\b[^\n]{0,40}-[12]\d{9}\b|work_element_count > 0"
        r"|too large (to be indexed|for (int32|32.?bit))|int32 overflow|overflows? (an? )?(int32|32.?bit)",
    ),
    (
        "host",
        r"cpuallocator|bad_alloc|bad allocation|unable to allocate [\d.]+ \w+ for an array"
        r"|cannot allocate memory|by allocator (mkl)?cpu|\bmemoryerror\b"
        r"|paging file is too small|out of host memory|error_out_of_host_memory",
    ),
    (
        "device",
        r"out of (\w+ )?memory|(status|error)_out_of_(device_)?memory|errormemoryallocation|erroroutofmemory"
        r"|\boom\b|(not enough|insufficient)( \w+){0,2} memory|error allocating"
        r"|(failed to|could not|couldn't|cannot|can't|unable to) allocate",
    ),
    (
        "maybe",
        r"status_alloc(ation)?_failed|no algorithm worked|(convolution|cudnn) algorithm"
        r"|(cudnn|cublas|cusolver|cufft|miopen)_(status_)?(internal_error|not_initialized|execution_failed)"
        r"|blas \w+ launch failed|(dnn|blas)( library| support)? initialization failed"
        r"|(create|initialize) (cudnn|cublas|blas|dnn)|without (blas|dnn) support|dnn library is not found"
        r"|fail(ed)? to find the dnn|cudnn (\w+ )?launch failure|failed to call (thenrnn|dornn)"
        r"|unable to find an engine|[xy]nnpack operation failed|could not create a primitive(?! desc)"
        r"|device_lost|error_out_of_resources",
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
    if text.startswith(_KERAS_WRAPPER) and error.__context__ is not None:
        return classify(error.__context__)
    return None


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
