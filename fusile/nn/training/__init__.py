"""Training a model, whole runs or a step at a time, and running it over a data set."""

from fusile.nn.training.descent import descend
from fusile.nn.training.fitting import fit
from fusile.nn.training.history import History
from fusile.nn.training.inference import evaluate, predict
from fusile.nn.training.objective import accuracy
from fusile.nn.training.precision import LossScale
from fusile.nn.training.steps import TrainingState
from fusile.nn.training.trainer import Trainer

__all__ = ["History", "LossScale", "Trainer", "TrainingState", "accuracy", "descend", "evaluate", "fit", "predict"]
