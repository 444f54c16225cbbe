"""The hypermodel, for use with any of KerasTuner's tuners."""

import inspect
import math
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import keras
import keras_tuner
import numpy as np
from keras_tuner.errors import FailedTrialError, FatalValueError

from keras_mcvsvm.head_conversion import with_svm_head
from keras_mcvsvm.layers import SVMHead
from keras_mcvsvm.ops.activations import get_output_activations
from keras_mcvsvm.optimizers import Schedule, unwrap_optimizer
from keras_mcvsvm.search import compile_arguments, objective, parallel
from keras_mcvsvm.search.builders import Builder
from keras_mcvsvm.search.hyperparameters import ORDINARY_BACKBONE, build_learning_rate
from keras_mcvsvm.search.trial_setup import TrialSetup
from keras_mcvsvm.training import memory, model_factory
from keras_mcvsvm.training.backbone_loader import get_backbone
from keras_mcvsvm.training.config import ModelConfig
from keras_mcvsvm.training.devices import use_precision
from keras_mcvsvm.training.errors import StopOnDivergence, TrainingError, translate_oom_error
from keras_mcvsvm.training.loss_specs import LOSS_SPECS
from keras_mcvsvm.training.settings import Settings
from keras_mcvsvm.validation import check_integer, raise_invalid_argument

_ADAPT_SAMPLE_SIZE = 128
_KERAS_BATCH_SIZE = 32
_RATE_CALLBACKS = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)
# These settings define the batches or the phases of a run, which the caller of `fit` controls.
_UNSUPPORTED_SETTINGS = (
    *("batch_size", "steps_per_epoch", "flip", "shift", "limit", "imbalance", "refit", "seed"),
    *("recipe", "image_size", "freeze_epochs", "fine_tune", "prior"),
    *("file_column", "label_column", "split_column", "label_pattern"),
    *("groups", "group_column", "group_pattern"),
)


class MCVSVMHyperModel(keras_tuner.HyperModel):
    """Searches lambda, or for the hinge losses the L2 strength, and the learning rate schedule.

    The hyperparameters are `penalty` or `l2`; `learning_rate`; `schedule`; and `warmup`, or
    `first_drop` and `second_drop`. Override one by declaring it in the tuner's `hyperparameters`.
    Use a metric as the objective: the loss falls with lambda, even for a worse model.

    If the function compiles its model, each trial keeps those arguments, and varies only what is
    searched. A Keras cross-entropy is replaced by `MCVSVM`. An optimiser's own schedule is kept.

    Args:
        backbone: A backbone's name, or a function that returns a classifier. It gets `hp` if it has
            a required parameter or one named `hp`, and may add hyperparameters of its own.
        input_shape: `(height, width, channels)`, for a named backbone. Pixels run from 0 to 255.
        num_classes: Required for a named backbone. A function's model keeps its own by default.
        convert: Whether to replace the head of the function's model, with `with_svm_head`. If
            not, each call must return a new model whose last layer has a kernel.
        optimizer, loss: A name as in `Settings`, or an object, which is copied for each trial. They
            take precedence over the function's `compile`, and so does `metrics`.
        metrics: A list, as for `compile`. The accuracy is added to it.
        precision: A Keras dtype policy, such as `"mixed_float16"`. By default it is the global
            policy, which KerasTuner would otherwise reset before each trial.
        **settings: Fields of `Settings`, such as `width` or `learning_rate`. The searched ones
            become the defaults. `epochs` is the length of the schedule; only the workers of a
            distributed Hyperband need it.

    Raises:
        ValueError: If a setting defines the batches, or needs center loss or the exact solver;
            if the loss is neither ours nor a cross-entropy; or if an object cannot be copied.

    Example:
        ```python
        hypermodel = km.tuning.MCVSVMHyperModel("quicknet", (32, 32, 3), num_classes=10)
        tuner = keras_tuner.RandomSearch(hypermodel, "val_accuracy", max_trials=8)
        tuner.search(images, labels, validation_split=0.1, epochs=5)
        ```
    """

    def __init__(
        self,
        backbone: str | Callable[..., keras.Model] = "quicknet",
        input_shape: tuple[int, ...] | None = None,
        num_classes: int | None = None,
        *,
        convert: bool = True,
        optimizer: str | keras.Optimizer | None = None,
        loss: str | keras.Loss | Callable[..., Any] | None = None,
        metrics: Sequence[Any] | None = None,
        precision: str | None = None,
        name: str | None = None,
        tunable: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(name=name, tunable=tunable)
        for key in settings.keys() & _UNSUPPORTED_SETTINGS:
            raise_invalid_argument(key, "unset, as `search` defines the batches", settings[key])
        self._arguments, names = compile_arguments.split_arguments(optimizer, loss, metrics)
        self._builder = None if isinstance(backbone, str) else Builder(backbone)
        self._settings = {key: value for key, value in settings.items() if value is not None}
        self._settings |= {**names, "backbone": ORDINARY_BACKBONE if self._builder else backbone}
        base = Settings(**self._settings)
        if LOSS_SPECS[base.loss].centers or base.optimizer == "exact":
            raise_invalid_argument("settings", "neither center loss nor the exact solver", names)
        self._spec = get_backbone(base.backbone)
        if isinstance(backbone, str):
            self._spec.check_arguments(backbone, base.width, base.weights)
            check_integer("num_classes", num_classes, 1)
            if input_shape is None or len(input_shape) != 3:
                raise_invalid_argument("input_shape", "(height, width, channels)", input_shape)
        self.backbone, self.input_shape, self.num_classes = backbone, input_shape, num_classes
        self.weights, self.epochs = base.weights, base.epochs
        self.convert, self.precision = (
            convert,
            precision and keras.dtype_policies.get(precision).name,
        )
        self._global_precision = keras.config.dtype_policy().name
        self._schedules: MutableMapping[keras.Model, Schedule] = weakref.WeakKeyDictionary()
        objective.register_maximized_metrics()
        parallel.configure_gpu_memory()
        parallel.exempt_chief_from_proxy()

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        # A float32 policy may only be KerasTuner's reset, so an earlier one is remembered.
        if keras.config.dtype_policy().name != "float32":
            self._global_precision = keras.config.dtype_policy().name
        with use_precision(self.precision or self._global_precision):
            source = self._builder and self._builder.build_model(hp)
            arguments = compile_arguments.get_compile_arguments(source) | self._arguments
            if "metrics" in self._arguments:
                arguments["metrics"] = compile_arguments.copy_metrics(arguments["metrics"])
            setup = TrialSetup(arguments, self._settings, self.num_classes or _count_units(source))
            config = setup.declare_config(hp, bool(self._builder and self._builder.hp_parameter))
            if source is None:
                model = source = self._build_named_classifier(config)
            else:
                model = self._prepare_head(source, config, setup.has_metrics)
            rate = setup.schedule or build_learning_rate(config, steps=None)
            if isinstance(rate, Schedule) and not setup.schedule:
                self._schedules[model] = rate
            return setup.compile_model(model, source, config, rate)

    def _build_named_classifier(self, config: ModelConfig) -> keras.Model:
        assert self.input_shape and self.num_classes
        noise = np.random.default_rng(0).uniform(0, 255, (8, *self.input_shape))
        backbone = model_factory.build_backbone(config, noise, (0, 255), frozen=False)
        return model_factory.add_head(config, backbone, self.num_classes)

    def _prepare_head(
        self, model: keras.Model, config: ModelConfig, has_metrics: bool
    ) -> keras.Model:
        regularizer = model_factory.build_regularizer(config)
        if self.convert:
            activation, units = get_output_activations(model)[0], _count_units(model)
            # Keras' metrics expect values from 0 to 1, so the activation stays if it still fits.
            fits = (units == 1) == ((self.num_classes or units) == 1)
            is_kept = has_metrics and fits and activation in ("softmax", "sigmoid")
            return with_svm_head(
                model, self.num_classes, regularizer, activation if is_kept else "auto"
            )
        if not model.built:
            raise ValueError("Expected `backbone` to return a built model. Call it on a batch.")
        head = model.layers[-1]
        if regularizer and isinstance(head, SVMHead):
            head.set_kernel_regularizer(regularizer)
        elif regularizer:
            head.kernel_regularizer = head.kernel.regularizer = regularizer
        return model

    @memory.release_custom_gradients()
    def fit(
        self, hp: keras_tuner.HyperParameters, model: keras.Model, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls `model.fit` with the schedule's length set. A trial that diverges fails.

        Train the best model through this method too, as `hypermodel.fit(hp, model, ...)`. The
        model's own `fit` cannot set the schedule's length, and keeps the peak rate.
        """
        bound = inspect.signature(model.fit).bind(*args, **kwargs)
        bound.apply_defaults()
        options = bound.arguments
        steps, callbacks = _get_steps_per_epoch(options), list(options["callbacks"] or [])
        oracles = [callback.tuner.oracle for callback in callbacks if hasattr(callback, "tuner")]
        epochs = self._get_schedule_epochs(hp, options["epochs"], oracles)
        checks = [
            StopOnDivergence(),
            *(objective.ScalarObjectiveCheck(x.objective) for x in oracles),
        ]
        if model in self._schedules:
            _reject_rate_callbacks(callbacks)
            self._schedules[model].steps = steps * epochs
        # With gradient accumulation, `iterations` is derived from this variable, the batch count.
        unwrap_optimizer(model.optimizer).variables[0].assign(steps * options["initial_epoch"])
        if self._spec.adapt and not options["initial_epoch"] and not self.weights:
            network = next(layer for layer in model.layers if isinstance(layer, keras.Model))
            self._spec.adapt(network, _get_first_images(options["x"]))
        try:
            with translate_oom_error("Lower the batch size, or the size of the model."):
                return model.fit(**{**options, "callbacks": [*checks, *callbacks]})
        except TrainingError as error:
            raise FailedTrialError(str(error)) from error

    def _get_schedule_epochs(self, hp: Any, epochs: int, oracles: list[Any]) -> int:
        """Hyperband trains a run in parts, and the schedule must span all of them."""
        if not (oracles and "tuner/epochs" in hp.values):
            return self.epochs or epochs
        if max_epochs := self.epochs or getattr(oracles[0], "max_epochs", None):
            return max_epochs
        raise FatalValueError("On a Hyperband worker, give MCVSVMHyperModel `epochs=max_epochs`.")


def _count_units(model: keras.Model | None) -> int:
    """Returns the size of the first output, or 0 for a model without a graph."""
    outputs = getattr(model, "outputs", None)
    return outputs[0].shape[-1] if outputs else 0


def _get_steps_per_epoch(options: dict[str, Any]) -> int:
    if options["steps_per_epoch"]:
        return options["steps_per_epoch"]
    if hasattr(first := keras.tree.flatten(options["x"])[0], "shape"):
        held_out = 0 if options["validation_data"] is not None else options["validation_split"]
        batch_size = options["batch_size"] or _KERAS_BATCH_SIZE
        return math.ceil(math.floor(len(first) * (1 - held_out)) / batch_size)
    try:
        return len(options["x"])
    except TypeError:
        message = "The schedule needs the number of batches. Pass `steps_per_epoch` to `search`."
        raise FatalValueError(message) from None


def _get_first_images(x: Any) -> np.ndarray:
    if hasattr(x, "shape"):
        return np.asarray(x[:_ADAPT_SAMPLE_SIZE], "float32")
    first_batch = x[0] if isinstance(x, keras.utils.PyDataset) else next(iter(x))
    return np.asarray(first_batch[0], "float32")


def _reject_rate_callbacks(callbacks: list[Any]) -> None:
    for callback in callbacks:
        if isinstance(callback, _RATE_CALLBACKS):
            raise FatalValueError(
                f"{type(callback).__name__} conflicts with the searched learning rate schedule. "
                'Remove it, or declare `hp.Fixed("schedule", "constant")` in the '
                "tuner's `hyperparameters`."
            )
