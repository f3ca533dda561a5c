"""The cases of `python -m keras_memguard check`. Each runs in a process of its own, as a cap is for good."""
