"""Run the case that is named, as `module.function`, and print how it went as a last line of JSON."""

import json
import pkgutil
import sys
import traceback

from keras_memguard.check.capping import CannotCap


def run(name: str) -> tuple[str, str]:
    try:
        return "ok", pkgutil.resolve_name(f"{__package__}.{name}")()
    except CannotCap as error:
        return "skipped", str(error)
    except Exception as error:
        traceback.print_exc()
        return "FAILED", f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    print(f"\n{json.dumps(run(sys.argv[1]))}")
