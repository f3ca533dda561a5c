"""What a memory log says about how its runs went."""

from collections.abc import Iterator
from typing import Any

from keras_memguard.core import MIB, format_bytes
from keras_memguard.monitoring import logfile
from keras_memguard.monitoring.leaks import Usage, find_leak
from keras_memguard.reporting import tables


def describe(log: logfile.Log) -> str:
    parts = ["\n".join(_describe_run(logfile.by_epoch(run))) for run in log.runs]
    if log.torn:
        parts.append(f"Skipped {log.torn} torn line{'s' * (log.torn > 1)}.")
    if log.newer:
        parts.append(f"Skipped {log.newer} line{'s' * (log.newer > 1)} that only a newer keras_memguard can read.")
    return "\n\n".join(parts)


def _describe_run(rows: list[dict[str, Any]]) -> Iterator[str]:
    last = rows[-1]
    planned = f" of {last['epochs']}" if last.get("epochs") else ""
    yield f"Run started {last['run']}"
    yield tables.as_text(tables.memory_table(rows))
    yield f"The log ends {'after' if last['finished'] else 'during'} epoch {last['epoch'] + 1}{planned}."
    for name, key in (("Host", "host"), ("GPU", "gpu")):
        used, peak, limit = (f"{key}_{part}_mb" for part in ("mem", "peak", "limit"))
        limited = [row for row in rows if row.get(limit) and None not in (row.get(used), row.get(peak))]
        if not limited:
            continue
        worst = max(limited, key=lambda row: row[peak] / row[limit])
        yield (
            f"{name} memory peaked at {format_bytes(worst[peak] * MIB)} in epoch {worst['epoch'] + 1}: "
            f"{worst[peak] / worst[limit]:.0%} of the {format_bytes(worst[limit] * MIB)} limit."
        )
        done = [row for row in limited if row["finished"]]
        history = [Usage(*(int(x * MIB) for x in (row[used], row[peak], row[limit] - row[used]))) for row in done]
        if done and (leak := find_leak(name, history, done[-1]["epoch"] + 1, last.get("epochs") or 0)):
            yield str(leak)
    for card in last.get("nvml") or ():
        sizes = {"reserved_mb": "reserved by this process", "others_mb": "used by others", "total_mb": "in all"}
        known = [f"{format_bytes(card[key] * MIB)} {text}" for key, text in sizes.items() if card[key] is not None]
        yield f"GPU {card['index']} ({card['name']}): {', '.join(known) or 'no figures'}."
