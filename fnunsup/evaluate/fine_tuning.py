"""Fine-tuning as a probe: one run of `models.classifier`, kept at the step that is best on the validation rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, nn, optim, random
from fnunsup.evaluate import _folds, _labelled
from fnunsup.evaluate._labelled import ClassWeights, Pair
from fnunsup.models import classifier
from fnunsup.models._shared.encoders import encoder_params
from fnunsup.random import Key
from fnunsup.train.api import fit
from fnunsup.train.results.run import Run
from fnunsup.tree import Tree


class FineTuned(NamedTuple):
    """Scores and predictions on the test set, and the classifier that made them."""

    accuracy: float
    balanced_accuracy: float
    predictions: Any
    params: classifier.Params
    classes: np.ndarray
    model: classifier.Model
    run: Run

    def probabilities(self, x: Any) -> Float[Tensor, "rows classes"]:
        """The probability of each of `classes`, for the new inputs `x`."""
        return classifier.probabilities(self.model, self.params, self._aligned(x))

    def predict(self, x: Any) -> Any:
        """The likeliest label of each of the new inputs `x`."""
        return _labelled.decoded(classifier.predict(self.model, self.params, self._aligned(x)), self.classes)

    def _aligned(self, x: Any) -> Any:
        return _columns.aligned(x, _columns.names_of(self.params), source="train")

    def __repr__(self) -> str:
        return f"FineTuned({_labelled.score_text(self)})"


def fine_tune(
    key: Key,
    train: Pair,
    test: Pair,
    *,
    encoder: nn.Net,
    params: Tree = None,
    divide_by: float = 1,
    validation: Pair | None = None,
    class_weights: ClassWeights = None,
    optimizer: optim.Optimizer | None = None,
    steps: int = 500,
    batch_size: int = 64,
    frozen: bool = False,
    encoder_rate: float | None = None,
    augment: Callable[[Key, Tensor], Tensor] | None = None,
    progress: bool = False,
) -> FineTuned:
    """Train `encoder` and a linear head on `train`, and score them on `test`.

    Args:
        train, test: Each is a pair (inputs, labels).
        encoder: A net from inputs to features.
        params: The encoder's pretrained params, or a method's whole params, which also match a DataFrame's columns to
            those of the pretraining. Without them it trains from scratch.
        divide_by: Inputs are divided by it. Use the value of the pretraining, such as 255 for uint8 images.
        validation: The pair on which the best of ten evaluations is chosen, by accuracy with the class weights. By
            default it is a stratified fifth of `train`, which is then not trained on. If consecutive rows are
            related, as in a time series, that fifth is made of consecutive rows of each class, and a second run
            then takes the chosen number of steps on all of `train`.
        class_weights: "balanced", or a weight for each label.
        optimizer: By default Adam at 1e-3.
        steps, batch_size, progress: As in `fu.fit`.
        frozen, encoder_rate, augment: As in `classifier.algorithm`.

    >>> pair = torch.eye(2).repeat(10, 1), torch.arange(20) % 2
    >>> fine_tune(random.key(0), pair, pair, encoder=nn.linear(2, 4), optimizer=optim.adam(0.1), steps=10).accuracy
    1.0
    """
    every = max(1, _checks.count("steps", steps) // 10)
    _checks.count("batch_size", batch_size)
    inputs, labels = _labelled.unpacked(train, "train")
    rows, classes = _labelled.training((_columns.aligned(inputs, _columns.names_of(params), "train"), labels))
    rows = rows._replace(columns=rows.columns or _columns.names_of(params))
    fold_key, init_key, fit_key = random.split(key, 3).to(rows.x.device)
    tested = _labelled.held_out(test, "test", rows, classes)
    data, held_out, related = (rows.x, rows.codes), None, False
    if validation is not None:
        held_out = _labelled.validating(validation, rows, classes)[:2]
    elif (fold := _folds.fifth(fold_key, order := _folds.order_of(_labelled.flat(rows.x), rows.codes))).held.any():
        data, held_out = ((rows.x[side], rows.codes[side]) for side in fold)
        related = order.reach > 0

    encoder_key = random.fold_in(init_key, 0)
    params = encoder.init(encoder_key) if params is None else encoder_params(encoder, encoder_key, params)
    features = encoder.apply(params, rows.x[:2] if divide_by == 1 else rows.x[:2] / divide_by)
    head = nn.sequential(
        lambda features: features.reshape(len(features), -1),
        nn.linear(features[0].numel(), len(classes), dtype=features.dtype),
    )
    model = classifier.Model(encoder, head, len(classes), divide_by)
    weights = _labelled.weights_of(class_weights, data[1], classes)
    algorithm = classifier.algorithm(
        model,
        optimizer or optim.adam(1e-3),
        class_weights=weights,
        frozen=frozen,
        encoder_rate=encoder_rate,
        augment=augment,
    )

    def evaluate(params: classifier.Params, key: Key, data: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        info = classifier.evaluate(model, params, key, data)
        # A few rows soon tie on accuracy; the loss then decides.
        score = weights[data[1]] * info["accuracy"] - 1e-6 * info["loss"]
        return {"loss": info["loss"], "accuracy": info["accuracy"], "score": score}

    def trained(data: tuple[Tensor, Tensor], held_out: Any, steps: int) -> Run:
        run = fit(
            fit_key,
            algorithm._replace(evaluate=evaluate),
            data,
            params=classifier.init(model, init_key, params),
            steps=steps,
            batch_size=min(batch_size, len(data[0])),
            held_out=held_out,
            every=every,
            keep_best=("val/score", "max") if held_out else None,
            progress=progress,
        )
        if run.status == "diverged":
            raise FloatingPointError("fine-tuning diverged, so it has no score; give `optimizer` a lower learning rate")
        return run

    run = trained(data, held_out, steps)
    if related:
        evaluated_at, scores = run.curve("val/score")
        run, held_out = trained((rows.x, rows.codes), None, int(evaluated_at[int(scores.argmax())])), None
    best = _columns.named(run.best_params if held_out else run.params, rows.columns)
    with torch.no_grad():
        predictions = _labelled.decoded(classifier.predict(model, best, tested.x), classes)
    return FineTuned(*_labelled.scores(tested.labels, predictions), predictions, best, classes, model, run)
