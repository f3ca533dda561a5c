"""Rules and values that know nothing of Keras."""

from keras_memguard.core.cuts import Cuts, even_cuts, halvings
from keras_memguard.core.errors import Kind, classify, tolerating_faults
from keras_memguard.core.options import Mode, Options, check_count, reject
from keras_memguard.core.units import MIB, format_bytes
