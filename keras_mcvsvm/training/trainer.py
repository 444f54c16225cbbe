"""The training modes, and the `Trainer` that runs them for `train`, `tune` and `compare`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_mcvsvm.applications.feature_extraction import get_feature_widths
from keras_mcvsvm.data import Dataset, Split, splitting
from keras_mcvsvm.data.feature_groups import find_feature_groups
from keras_mcvsvm.inference.classifier import Classifier
from keras_mcvsvm.inference.features import FeatureExtractor
from keras_mcvsvm.training import fit_loop, linear_probe, memory, model_factory
from keras_mcvsvm.training.backbone_loader import get_backbone
from keras_mcvsvm.training.config import TrainingConfig, get_training_split
from keras_mcvsvm.training.devices import Devices, use_float32
from keras_mcvsvm.training.errors import translate_oom_error
from keras_mcvsvm.training.fit_loop import FitOptions
from keras_mcvsvm.training.loss_specs import build_loss
from keras_mcvsvm.training.model_pool import ModelPool
from keras_mcvsvm.training.result import TrainingResult
from keras_mcvsvm.training.tasks import get_task


class Trainer:
    """Trains configurations on one data set. Those with one frozen backbone share its features."""

    def __init__(self, data: Dataset, devices: Devices) -> None:
        self.data, self.devices, self.num_classes = data, devices, len(data.class_names)
        self.task = get_task(data.multi_label)
        self._extractors: dict[Any, FeatureExtractor] = {}
        self._model_pool = ModelPool()

    def fit(self, config: TrainingConfig, options: FitOptions) -> TrainingResult:
        """Runs the configuration's training mode to the end, and balances the classes."""
        self._model_pool = ModelPool()  # Any search is over, so its model can be freed.
        modes = {
            "gradient": self._train_by_gradient_descent,
            "linear": self._fit_linear_model,
            "linear_probe": self._fit_linear_probe,
            "fine_tuning": self._fine_tune_model,
        }
        with _explain_oom_error(config):
            result = modes[config.mode](config, options)
            return self._balance_classes(config.prior, result) if self.devices.is_chief else result

    def fit_trial(self, config: TrainingConfig, options: FitOptions, epochs: int) -> list[float]:
        """Returns the validation metric after each of `epochs`; one value for the solver."""
        if not config.uses_gradient_descent:
            memory.release_models()
            held_out = self.fit(config, options).get_held_out_scores(self.data.val)
            return [self.task.compute_metric(*held_out)]
        with _explain_oom_error(config):
            weights = self._fit_initial_head(config) if config.uses_linear_probe else []
            options = options._replace(stop_epoch=epochs, build_model=self._model_pool.get_model)
            state = fit_loop.fit_model(config, self.data, self.devices, options, weights)
        return state.history[f"val_{self.task.metric}"]

    def regroup_data(self, config: TrainingConfig) -> bool:
        """Splits ungrouped data again if its pretrained features have clusters; returns whether.

        The probe reuses the features. With `limit` or `imbalance` it would need only some.
        """
        is_subset = config.limit or config.imbalance
        is_allowed = config.groups and self.data.sort_keys is not None and not is_subset
        if not (is_allowed and config.uses_linear_probe):
            return False
        parts, order = splitting.list_unsplit_parts(self.data)
        with _explain_oom_error(config):
            extractor = self._get_extractor(config, self._get_probe_splits(config))
            extractor.extract_splits(list(self.data.splits.values()))
        width = get_feature_widths(extractor.backbone)[0]
        columns = [(extractor.get_features(s)[:, :width], s.labels, s.group_ids) for s in parts]
        ids = find_feature_groups(*(np.concatenate(c)[order] for c in zip(*columns, strict=True)))
        if ids is not None:
            self.data = splitting.regroup_dataset(self.data, ids.tolist())
        return ids is not None

    def count_held_out(self, config: TrainingConfig) -> int:
        """Returns the sample size behind the values of `fit_trial`."""
        return self.task.compute_effective_size(self.list_held_out_splits(config))

    def list_held_out_splits(self, config: TrainingConfig) -> list[Split]:
        return self._get_probe_splits(config) if config.mode == "linear_probe" else [self.data.val]

    def _train_by_gradient_descent(
        self, config: TrainingConfig, options: FitOptions
    ) -> TrainingResult:
        train = get_training_split(config, self.data)
        if config.refit:
            linear_probe.check_solver_limits(len(train), 1, self.num_classes, "Remove --refit.")
        result = self._run_fit_loop(config, options)
        is_refitted = config.refit and self.devices.is_chief
        if is_refitted:
            is_refitted = linear_probe.refit_head(
                config, result.classifier, result.extractor, train, self.data.val
            )
        return result._replace(is_class_weighted=is_refitted)

    def _fit_linear_model(self, config: TrainingConfig, options: FitOptions) -> TrainingResult:
        split = get_training_split(config, self.data)
        advice = "Lower --image-size, or train by gradient descent with --optimizer adamw."
        extractor = self._get_extractor(config, [split], advice)
        train, val = (
            linear_probe.extract_samples(extractor, [each], config.prior, self.num_classes)
            for each in (split, self.data.val)
        )
        logged_split = self.data.val if options.verbose else None
        best, history = linear_probe.fit_validated_head(config, train, val, logged_split)
        classifier = self._attach_head(
            config.replace(l2=best.l2), extractor, best.kernel, best.bias
        )
        return TrainingResult(classifier, extractor, [split], str(self.devices), history)

    def _fit_linear_probe(self, config: TrainingConfig, _: FitOptions) -> TrainingResult:
        config, splits = config.replace(mode="linear_probe"), self._get_probe_splits(config)
        extractor = self._get_extractor(config, splits)
        extractor.extract_splits([splits[0], self.data.val, self.data.test])
        probe = self._solve_probe(config, extractor, splits)
        classifier = self._attach_head(config, extractor, probe.kernel, probe.bias)
        result = TrainingResult(classifier, extractor, splits, str(self.devices))
        result = result._replace(out_of_fold=probe.out_of_fold, is_cross_validated=True)
        return result._replace(selection=probe.selection | {"fine_tuned": False})

    def _fine_tune_model(self, config: TrainingConfig, options: FitOptions) -> TrainingResult:
        """Keeps the probe unless fine-tuning raises the validation metric under the prior."""
        probe, head = self._fit_linear_probe(config, options), self._fit_initial_head(config)
        tuned, val = self._run_fit_loop(config, options, head), self.data.val
        # Both candidates are compared with their logit adjustment, as they would be saved.
        scores = tuned.compute_scores(val) + self._fit_validation_adjustment(config.prior, tuned)
        after = self.task.compute_metric(scores, val.labels, config.prior)
        before = self.task.compute_metric(
            probe.extractor.get_features(val) @ head[0] + head[1], val.labels, config.prior
        )
        key = f"val_{self.task.metric}"
        selection = {**probe.selection, "fine_tuned": after > before, f"frozen_{key}": before}
        selection |= {f"fine_tuned_{key}": after, "val_images": len(val)}
        kept = tuned._replace(out_of_fold=probe.out_of_fold) if after > before else probe
        return kept._replace(history=tuned.history, selection=selection)

    def _balance_classes(self, prior: str, result: TrainingResult) -> TrainingResult:
        """Adds the task's offsets to the head's bias. Every training mode passes through here."""
        if out_of_fold := result.out_of_fold:
            offsets = linear_probe.fit_out_of_fold_adjustment(prior, out_of_fold)
            out_of_fold = out_of_fold._replace(scores=out_of_fold.scores + offsets)
        if not result.is_cross_validated:
            offsets = self._fit_validation_adjustment(prior, result)
        result.classifier.head.bias.assign_add(offsets)
        return result._replace(out_of_fold=out_of_fold)

    def _fit_validation_adjustment(self, prior: str, result: TrainingResult) -> np.ndarray:
        train, (scores, labels) = result.train_splits[0], result.get_held_out_scores(self.data.val)
        return self.task.fit_offsets(prior, train.labels, scores, labels, result.is_class_weighted)

    def _run_fit_loop(
        self, config: TrainingConfig, options: FitOptions, head: Sequence[np.ndarray] = ()
    ) -> TrainingResult:
        state = fit_loop.fit_model(config, self.data, self.devices, options, head)
        if state.epoch != config.epochs:
            raise RuntimeError(
                f"A callback stopped the run after epoch {state.epoch}; it can resume."
            )
        model = fit_loop.restore_model(config, self.data, state)
        classifier = Classifier(model, self.data.class_names, multi_label=config.multi_label)
        extractor, train = (
            FeatureExtractor(classifier.backbone),
            get_training_split(config, self.data),
        )
        return TrainingResult(
            classifier, extractor, [train], state.devices or str(self.devices), state.history
        )

    def _fit_initial_head(self, config: TrainingConfig) -> list[np.ndarray]:
        """Returns the weights that fine-tuning starts from, fitted without the validation split."""
        splits = self._get_probe_splits(config)
        extractor, train = self._get_extractor(config, splits), splits[0]
        kernel, bias, out_of_fold, _ = self._solve_probe(config, extractor, [train])
        if config.prior == "balanced":
            bias += linear_probe.fit_out_of_fold_adjustment(config.prior, out_of_fold)
        weights = [kernel, bias]
        if config.has_centers:
            weights += [
                model_factory.compute_centers(
                    extractor.get_features(train), train.labels, len(bias)
                )
            ]
        return weights

    def _get_probe_splits(self, config: TrainingConfig) -> list[Split]:
        """The probe also trains on the validation split, unless the user fixed the image count."""
        train = get_training_split(config, self.data)
        return [train] if config.limit or config.imbalance else [train, self.data.val]

    def _solve_probe(
        self, config: TrainingConfig, extractor: FeatureExtractor, splits: Sequence[Split]
    ) -> linear_probe.Probe:
        samples = linear_probe.extract_samples(extractor, splits, config.prior, self.num_classes)
        group_ids = np.concatenate([np.asarray(split.group_ids) for split in splits])
        widths, l2 = get_feature_widths(extractor.backbone), None if config.select_l2 else config.l2
        return linear_probe.fit_cross_validated_head(
            samples, group_ids, widths, build_loss(config), l2, bool(self.data.group_source)
        )

    def _get_extractor(
        self,
        config: TrainingConfig,
        splits: Sequence[Split],
        advice: str = "Use fewer with --limit.",
    ) -> FeatureExtractor:
        """Returns the frozen backbone's extractor, after checking the solver's limits."""
        key = (
            config.uses_linear_probe,
            config.backbone,
            config.width,
            config.weights,
            config.image_size,
        )
        if key not in self._extractors:
            images = model_factory.sample_images(config, self.data)
            with use_float32():
                backbone = model_factory.build_backbone(
                    config, images, self.data.pixel_range, frozen=True
                )
            # Keeping only the latest one bounds the memory.
            self._extractors = {key: FeatureExtractor(backbone, cached=bool(backbone.weights))}
        feature_count = self._extractors[key].backbone.output_shape[1]
        linear_probe.check_solver_limits(
            sum(map(len, splits)), feature_count, self.num_classes, advice
        )
        return self._extractors[key]

    def _attach_head(
        self, config: TrainingConfig, extractor: FeatureExtractor, *weights: np.ndarray
    ) -> Classifier:
        """Returns a classifier whose model is compiled, so that the user can train it further."""
        with use_float32():
            model = model_factory.add_head(config, extractor.backbone, self.num_classes)
            model_factory.compile_model(model, config, config.learning_rate)
        model.layers[-1].set_weights(weights)
        return Classifier(model, self.data.class_names, multi_label=config.multi_label)


def _explain_oom_error(config: TrainingConfig) -> contextlib.AbstractContextManager[None]:
    option = (
        f"--batch-size (now {config.batch_size})" if config.uses_gradient_descent else "--limit"
    )
    # `--width` would replace a pretrained network by one from scratch.
    has_width = not (config.weights or callable(get_backbone(config.backbone).network))
    others = ", --image-size or --width" if has_width else " or --image-size"
    return translate_oom_error(f"Lower {option}{others}.")
