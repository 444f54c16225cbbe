"""Summarises the runs of a comparison, with significance tests."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from keras_mcvsvm.formatting import compute_wilson_interval, escape_text
from keras_mcvsvm.training.tasks import Task, find_task

type Row = dict[str, Any]


def group_rows(rows: Sequence[Row]) -> dict[str, dict[str, list[Row]]]:
    """Groups the rows by data set and backbone, and then by loss."""
    groups: dict[str, dict[str, list[Row]]] = {}
    for row in rows:
        group = groups.setdefault(f"{row['data']}, {row['backbone']}", {})
        group.setdefault(row["loss"], []).append(row)
    return groups


def get_test_values(group: dict[str, list[Row]]) -> tuple[Task, dict[str, list[Any]]]:
    """Returns a group's task, and each loss's test metric by seed; None where it diverged."""
    task = find_task(next(iter(group.values()))[0])
    return task, {
        loss: [run[f"test_{task.metric}"] for run in runs] for loss, runs in group.items()
    }


def _get_sample_size(row: Row) -> int:
    return int(row.get("test_sample_size") or row["test_images"])


def compute_sampling_noise(accuracy: float, image_count: int) -> float:
    """The 95% bound on the difference of two equal models that disagree at their error rate."""
    return 1.96 * math.sqrt((1 - accuracy) / image_count)


def format_significance(
    accuracies: Sequence[float], baseline: Sequence[float], test_images: int, is_seeded: bool = True
) -> str:
    """Formats the mean difference in points, and whether it exceeds the noise at 95% confidence.

    The noise combines the variance over seeds and the sampling error of the test split. The exact
    solver is deterministic, so two of its results have only the latter (`is_seeded=False`).
    """
    differences = np.subtract(accuracies, baseline).tolist()
    mean, count = statistics.mean(differences), len(differences)
    if count < 2 and is_seeded:
        return f"{100 * mean:+.2f}, significance needs 2 or more seeds"
    seed_noise = stats.t.ppf(0.975, count - 1) * stats.sem(differences) if is_seeded else 0
    sampling_noise = compute_sampling_noise(statistics.mean([*accuracies, *baseline]), test_images)
    noise = math.hypot(seed_noise, sampling_noise)
    outcome = "within the noise" if abs(mean) <= noise else "better" if mean > 0 else "worse"
    return f"{100 * mean:+.2f} ± {100 * noise:.2f}, {outcome}"


def format_progress(row: Row) -> str:
    """Formats the log line of one finished comparison run."""
    task = find_task(row)
    value = row[f"test_{task.metric}"]
    sizes = _get_sample_size(row), row["test_images"]
    outcome = "diverged" if value is None else task.format_metric(value, *sizes)
    name = escape_text(f"{row['data']}, {row['backbone']}, {row['loss']}")
    seed = "" if row["seed"] is None else f", seed {row['seed']}"
    return f"{name}{seed}: {outcome} in {row['seconds']} s"


def format_comparison(rows: Sequence[Row]) -> str:
    lines = []
    for title, group in group_rows(rows).items():
        (task, accuracies), baseline = get_test_values(group), next(iter(group))
        image_count = group[baseline][0]["test_images"]
        sample_size, heading = _get_sample_size(group[baseline][0]), f"test {task.title}    "
        lines += ["", f"{escape_text(title)}, {image_count:,} test images"]
        lines.append(f"  {'loss':<19}{heading}{'95% interval':<16}against {baseline}")
        for loss, values in accuracies.items():
            if diverged_count := values.count(None):
                lines.append(f"  {loss:<19}diverged with {diverged_count} of {len(values)} seeds")
                continue
            deviation = f" ± {100 * statistics.stdev(values):.2f}" if len(values) > 1 else ""
            mean = f"{100 * statistics.mean(values):.2f}{deviation}"
            line = f"  {loss:<19}{mean:<{len(heading)}}"
            low, high = compute_wilson_interval(statistics.mean(values), sample_size)
            line += f"{100 * low:.1f} to {100 * high:.1f}".ljust(16)
            if loss != baseline and None not in accuracies[baseline]:
                is_seeded = any(group[name][0]["seed"] is not None for name in (loss, baseline))
                line += format_significance(values, accuracies[baseline], sample_size, is_seeded)
            lines.append(line.rstrip())
    return "\n".join(lines)
