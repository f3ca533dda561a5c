"""The public names, which the package loads when one of them is first used."""

from keras_memguard.api.estimate import estimate_memory as estimate_memory
from keras_memguard.api.everywhere import guarded as guarded
from keras_memguard.api.guard import MemoryGuard as MemoryGuard
from keras_memguard.api.logger import MemoryLogger as MemoryLogger
from keras_memguard.api.signatures import safe_evaluate as safe_evaluate
from keras_memguard.api.signatures import safe_fit as safe_fit
from keras_memguard.api.signatures import safe_predict as safe_predict
from keras_memguard.core.errors import is_out_of_memory as is_out_of_memory
from keras_memguard.data.sequence import ArraySequence as ArraySequence
from keras_memguard.monitoring.release import release_memory as release_memory
from keras_memguard.reporting.estimate import Estimate as Estimate
from keras_memguard.reporting.report import Report as Report
