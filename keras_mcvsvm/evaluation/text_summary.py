"""Formats the metrics of a run or an evaluation as sentences, for the terminal and the report."""

from typing import Any

from keras_mcvsvm.formatting import escape_text, format_accuracy, format_interval, format_names
from keras_mcvsvm.training.tasks import MultiLabelTask, find_task

# A class is listed if its recall is below both this value and this fraction of the mean recall.
_LOW_RECALL, _LOW_RECALL_FRACTION = 0.5, 0.75
_MAX_LISTED_CLASSES = 5
type Metrics = dict[str, Any]


def summarize_run(metrics: Metrics) -> list[str]:
    image_count, unique_count = metrics["test_images"], metrics["test_images_without_copies"]
    lines = _summarize_selection(metrics["chosen"]) if metrics.get("chosen") else []
    task = find_task(metrics)
    lines.append(f"Test {task.title} {_format_metric(metrics, 'test_{}', image_count, True)}")
    if unique_count == 0:
        lines.append("Every test image has a near-duplicate in another split or class")
    elif unique_count < image_count:
        text = _format_metric(metrics, "test_{}_without_copies", unique_count)
        lines.append(f"Without near-duplicates {text}")
    if shared_count := metrics.get("test_images_in_shared_groups"):
        lines.append(f"{shared_count:,} test images share a group with another supplied split")
    return (
        lines
        + _summarize_groups(metrics, "test_")
        + _summarize_classes(metrics, "test_")
        + _summarize_unknown(metrics)
    )


def summarize_evaluation(metrics: Metrics) -> list[str]:
    image_count, seen_count = metrics["images"], metrics["trained_on"]
    title = find_task(metrics).title.capitalize()
    lines = [f"{title} {_format_metric(metrics, '{}', image_count, True)}"]
    if seen_count is None:
        lines.append("It is not known which of these the model was trained on")
    else:
        lines.append(f"The run was trained on {seen_count:,} of these images, or near-duplicates")
    if seen_count and seen_count < image_count:
        text = _format_metric(metrics, "{}_on_new", image_count - seen_count)
        lines.append(f"On the others {text}")
    if count := metrics["images_of_other_classes"]:
        fraction = metrics["unknown_share_of_other_classes"]
        suffix = "" if fraction is None else f", and {fraction:.0%} of them are flagged as unknown"
        lines.append(f"{count:,} more images are of classes that the model does not have{suffix}")
    return (
        lines
        + _summarize_groups(metrics, "")
        + _summarize_classes(metrics, "")
        + _summarize_unknown(metrics)
    )


def _summarize_groups(metrics: Metrics, prefix: str) -> list[str]:
    if not (count := metrics.get(f"{prefix}groups")):
        return []
    lines = [f"The intervals account for the {count:,} groups that these images are in"]
    if source := metrics.get("grouped_by"):
        lines[0] += f", by {escape_text(source)}"
        if untested := [name for name, n in metrics["per_class_images"].items() if not n]:
            lines.append(f"These classes have no test group: {format_names(untested)}")
    return lines


def _summarize_unknown(metrics: Metrics) -> list[str]:
    if (fraction := metrics.get("unknown_share")) is None:
        return []
    return [f"{fraction:.1%} of the images of known classes are flagged as unknown"]


def _get_sampling_efficiency(metrics: Metrics) -> float:
    """Returns the effective sample size of the accuracy per image, which is 1 without groups."""
    prefix = "test_" * ("test_groups" in metrics)
    if f"{prefix}groups" not in metrics:
        return 1
    return float(metrics[f"{prefix}sample_size"] / metrics[f"{prefix}images"])


def _format_metric(metrics: Metrics, template: str, count: int, is_main: bool = False) -> str:
    """Formats the value whose key is `template` with the task's metric filled in."""
    task = find_task(metrics)
    value = metrics[template.format(task.metric)]
    if not isinstance(task, MultiLabelTask):
        return format_accuracy(value, count, count * _get_sampling_efficiency(metrics))
    if value is None:
        return f"is undefined, as none of the {count:,} images has a class"
    interval = f" ({format_interval(*metrics[template.format('interval')])})" if is_main else ""
    return f"{value:.1%} on {count:,} images{interval}"


def _summarize_selection(selection: Metrics) -> list[str]:
    weight = selection["earlier_weight"]
    features = f"intermediate feature weight {weight:g}" if weight else "final features only"
    lines = [f"Selected by cross-validation: {features}, l2={selection['l2']:.2g}"]
    if "val_images" in selection:
        title = find_task(selection).title.replace("accuracy", "accuracy under the prior")
        for key, name in (("frozen", "linear probe"), ("fine_tuned", "fine-tuned")):
            text = _format_metric(selection, key + "_val_{}", selection["val_images"])
            lines.append(f"Validation {title}, {name}: {text}")
        model_name = "fine-tuned model" if selection["fine_tuned"] else "linear probe"
        lines.append(f"The {model_name} is kept")
    return lines


def _summarize_classes(metrics: Metrics, prefix: str) -> list[str]:
    multi_label = "per_class_recall" in metrics
    per_class = metrics["per_class_recall" if multi_label else "per_class_accuracy"]
    recalls = sorted((recall, name) for name, recall in per_class.items() if recall is not None)
    mean = sum(recall for recall, _ in recalls) / max(len(recalls), 1)
    if multi_label:
        macro, micro, exact = (metrics[prefix + k] for k in ("macro_f1", "micro_f1", "exact_match"))
        lines = [f"Every class is predicted correctly for {exact:.1%} of the images"]
        if recalls:
            lines.append(f"Macro F1 {macro:.1%} over {len(recalls):,} classes; micro {micro:.1%}")
    else:
        interval = format_interval(*metrics[f"{prefix}balanced_interval"])
        lines = [f"Balanced accuracy {mean:.1%} over {len(recalls):,} classes ({interval})"]
    threshold = min(_LOW_RECALL, _LOW_RECALL_FRACTION * mean)
    low_recalls = [(recall, name) for recall, name in recalls if recall == 0 or recall < threshold]
    for recall, name in low_recalls[:_MAX_LISTED_CLASSES]:
        count = metrics["per_class_images"][name]
        accuracy = format_accuracy(recall, count, count * _get_sampling_efficiency(metrics))
        lines.append(f"{escape_text(name)} has {'low' if recall else 'zero'} recall: {accuracy}")
    if (unlisted_count := len(low_recalls) - _MAX_LISTED_CLASSES) > 0:
        lines.append(f"{unlisted_count:,} more classes have low recall; the report lists them")
    return lines
